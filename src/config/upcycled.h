/* Derives the config of the MoE model that upcycling makes from a dense model. */
#pragma once

#include "config/config.h"

/* Fills `moe` with the spec of the upcycled model, and sets `*saved` to its config.json; release
 * that with json_object_put. Fails if the MoE family cannot reproduce the dense model's outputs.
 * `folder` is used only in error messages. */
moiety_status config_upcycle(json_object **saved, model_spec *moe, const model_config *config,
                             const model_spec *dense, int64_t experts, int64_t top_k,
                             const char *folder, moiety_error *err);
