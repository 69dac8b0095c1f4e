/* The config keys of a family whose full and sliding layers have different heads. */
#pragma once

#include "config/keys.h"
#include "config/settings_sink.h"

/* Both types' attention must be set to what the config's top-level keys say. */
void describe_heads_by_layer_type(key_reader *r, model_spec *spec);
void add_full_layer_settings(settings_sink *sink, const model_spec *spec);
void write_heads_by_layer_type(json_object *out, const model_spec *spec);
