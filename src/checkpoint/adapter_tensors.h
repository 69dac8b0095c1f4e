/* Presenting the adapters in a flat buffer as the tensors of a PEFT file. */
#pragma once

#include "checkpoint/parts.h"
#include "checkpoint/tensor_files.h"

/* One tensor of the file. */
typedef struct {
    range entries;
    bool is_fused; /* It holds all of a layer's experts. */
    /* It repeats an earlier tensor under another name: a shared A, or a tied head. */
    bool is_copy;
} adapter_tensor;

/* The source of a tensor_set. A zeroed struct is safe to free. */
typedef struct {
    const flat_buffer *buffer;
    adapter_tensor *tensors;
} adapter_tensors;

/* Makes `set` read one part of the state from `buffer`. The optimizer's parts have only the
 * trainable tensors, and no copies. Free `source` even after a failure. */
moiety_status adapter_tensors_as_set(adapter_tensors *source, const flat_buffer *buffer,
                                     state_part part, tensor_set *set, moiety_error *err);
void adapter_tensors_free(adapter_tensors *source);
