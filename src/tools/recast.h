/* Listed tensors as a set for the writer, with their floating-point numbers in another type. */
#pragma once

#include "base/progress.h"
#include "checkpoint/listing.h"
#include "checkpoint/writer.h"

/* All zero is none. */
typedef struct {
    listing from;
    dtype type; /* DTYPE_OTHER: each keeps its own */
    progress_counter *progress;
    const listed_tensor **order;
    void *piece;
} recast;

/* Once the first three fields are filled. Free it even after a failure. */
moiety_status recast_as_set(recast *r, const char *stem, tensor_set *set, moiety_error *err);
void recast_free(recast *r);

/* Stores values of the tensor `name` in a type, and refuses one that is too large for it. */
moiety_status narrow(void *to, dtype type, const float *values, int64_t count, const char *name,
                     moiety_error *err);
