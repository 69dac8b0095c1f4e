/* Merging an adapter into its base: each matrix W becomes W + scale * B A. */
#pragma once

#include "base/progress.h"
#include "checkpoint/writer.h"
#include "compute/device.h"
#include "tools/adapted_model.h"

/* The state of a merge. It holds pointers to itself, so do not copy it. A zeroed struct is safe to
 * free. */
typedef struct {
    adapted_model model;
    tokenizer tokenizer;
    dtype type;       /* DTYPE_OTHER keeps the dtype of each of the base's tensors, with bf16 for
                         quantized ones */
    int64_t *entries; /* the first entry of each saved tensor */
    tensor_cursor base, a, b;
    device *cpu;
    progress_counter *progress;
    /* The merged values of some whole rows of one entry, and the factors that they came from. */
    int64_t entry;
    range elements;
    float *values, *a_values, *b_values;
    void *quantized;
} merging;

/* Opens the adapter in `folder` and its base, and makes `set` the merged model's tensors. Free `m`
 * even after a failure. */
moiety_status merging_open(merging *m, const char *folder, const moiety_conversion *options,
                           dtype type, progress_counter *progress, tensor_set *set,
                           moiety_error *err);
void merging_free(merging *m);
