/* Flattens a model_spec into key-value settings, which cover everything that affects the model's
 * outputs. A checkpoint records the settings, and the ranks compare them. */
#pragma once

#include "config/config.h"

/* Adds the model's settings to `out`, under keys that begin with "model.". */
void model_settings(json_object *out, const model_spec *spec);

/* Returns a new object with the settings of one encoder. */
json_object *encoder_to_json(const encoder_spec *e);

/* Returns whether a key from model_settings affects the shapes of the tensors. */
bool setting_affects_shapes(const char *key);
