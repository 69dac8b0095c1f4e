/* A model's description as flat settings: all that its mathematics depends on. A checkpoint records
 * them, and ranks compare them. */
#pragma once

#include "config/config.h"

/* Adds them to `out`, under keys that begin with "model.". */
moiety_status model_settings(json_t *out, const model_spec *spec, moiety_error *err);

/* One encoder's, in an object of their own. NULL without memory. */
json_t *encoder_to_json(const encoder_spec *e);

/* Whether the tensors' shapes depend on one of the first function's keys. */
bool setting_shapes_tensors(const char *key);
