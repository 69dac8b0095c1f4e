/* The config keys of the token mixers: which layer has which, and each kind's own keys. */
#pragma once

#include "config/keys.h"
#include "config/settings_sink.h"

enum { MAX_HEADS = 4096 };

typedef struct {
    /* Fills the entries of `spec->mixers` that the family gives to this kind. The family, the
     * model's sizes, `layer_types` and the sliding layers' window are set already. */
    void (*describe)(key_reader *r, model_spec *spec);
    /* It is also called with a zeroed spec, whose family is NULL. */
    void (*add_settings)(settings_sink *sink, const model_spec *spec);
    /* Completes a config that is being saved, which has the given keys and the defaults. It may be
     * NULL. */
    void (*write_keys)(json_object *out, const model_spec *spec);
} mixer_keys;

extern const mixer_keys attention_keys, latent_keys, delta_net_keys;

/* Reads `num_attention_heads`. */
int64_t read_head_count(key_reader *r, const model_spec *spec);

/* The names in `layer_types`. */
extern const char *const layer_type_names[LAYER_TYPE_COUNT];

/* These call the functions of the family's mixers. With no family, the first calls every kind's. */
void add_mixer_settings(settings_sink *sink, const model_spec *spec);
void write_mixer_keys(json_object *out, const model_spec *spec);
