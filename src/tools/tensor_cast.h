/* Presenting the tensors of a listing to the writer, with floating-point tensors cast to another
 * dtype. */
#pragma once

#include "base/progress.h"
#include "checkpoint/writer.h"
#include "tools/dequantized.h"

/* The source of a tensor_set that casts. A zeroed struct is safe to free. */
typedef struct {
    listing from;
    dtype type;                   /* DTYPE_OTHER keeps each tensor's dtype */
    const char *carried_prefixes; /* of tensors that keep their dtype anyway, or NULL */
    progress_counter *progress;
    dequantized dequantized; /* A cast dequantizes. */
    const listed_tensor **order;
    void *chunk;
} tensor_cast;

/* Makes `set` read from `cast`, whose `from`, `type` and `progress` must be set. Free `cast` even
 * after a failure. */
moiety_status tensor_cast_as_set(tensor_cast *cast, const char *stem, tensor_set *set,
                                 moiety_error *err);
void tensor_cast_free(tensor_cast *cast);

/* Casts values of the tensor `name` to a dtype. It fails if a value overflows that dtype. */
moiety_status cast_floats(void *to, dtype type, const float *values, int64_t count,
                          const char *name, moiety_error *err);
