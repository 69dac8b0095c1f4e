/* The config of the MoE model that upcycling makes of a dense one. */
#pragma once

#include "config/config.h"

/* Describes the dense model's MoE sibling in `moe`, and gives its config for saving; release
 * `*saved` with json_object_put. Refuses a model whose outputs the sibling cannot reproduce.
 * `folder` is for messages. */
moiety_status config_upcycle(json_object **saved, model_spec *moe, const model_config *config,
                             const model_spec *dense, int64_t experts, int64_t top_k,
                             const char *folder, moiety_error *err);
