/* A config's RoPE settings, in the forms of transformers 4 and 5. */
#pragma once

#include "config/keys.h"
#include "config/settings_sink.h"

/* Reads the settings that all layers share, for heads of which RoPE may rotate `head_dim`
 * dimensions. */
rope_spec read_rope(key_reader *r, const family *f, int64_t head_dim);

/* Reads the settings that `rope_parameters` has for one layer type. */
rope_spec read_rope_of_type(key_reader *r, const family *f, int64_t head_dim, layer_type type);

/* Returns the factor by which YaRN's `mscale_all_dim` multiplies latent attention's scores. */
double yarn_score_factor(key_reader *r, const rope_spec *rope);

/* Writes the settings that all layers share into a config that is being saved. */
void write_rope_keys(json_object *out, const rope_spec *rope);

/* Adds the keys that transformers requires, and does not fill in, to a layer type's settings. */
void complete_rope_of_type(json_object *settings, const rope_spec *rope);

/* The settings' keys start with `prefix`, such as "model.". */
void add_rope_settings(settings_sink *sink, const char *prefix, const rope_spec *rope,
                       int64_t head_dim);
