/* A model's description as flat settings: all that its mathematics depends on. A checkpoint records
 * them, and ranks compare them. */
#pragma once

#include "config/config.h"

/* Adds them to `out`, under keys that begin with "model.". */
void model_settings(json_object *out, const model_spec *spec);

/* One encoder's, in an object of their own. */
json_object *encoder_to_json(const encoder_spec *e);

/* Whether the tensors' shapes depend on one of the first function's keys. */
bool setting_shapes_tensors(const char *key);
