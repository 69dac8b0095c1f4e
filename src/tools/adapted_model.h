/* An adapter together with its base, opened for reading and not loaded. */
#pragma once

#include "checkpoint/adapter_reader.h"

/* It holds pointers to itself, so do not copy it. A zeroed struct is safe to close. */
typedef struct {
    peft_folder folder;
    model_config config;
    param_table params;
    tensor_reader base, adapter;
} adapted_model;

/* Finds the tensors of both. `base` replaces the base that the adapter names, unless it is NULL.
 * Close `m` even after a failure, which leaves what was found until then. */
moiety_status adapted_model_open(adapted_model *m, const char *folder, const char *base,
                                 moiety_error *err);

/* Reads the base's weights, and refuses them if the adapter was trained over others. */
moiety_status adapted_model_check_base(adapted_model *m, moiety_error *err);

void adapted_model_close(adapted_model *m);
