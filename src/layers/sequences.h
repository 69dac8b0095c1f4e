/* How a micro-batch's rows form sequences. The sequences are concatenated, one token per row. */
#pragma once

#include "compute/operations.h"

typedef struct {
    int64_t count;
    const int32_t *starts;    /* host, [count + 1]: the first row of each sequence */
    const int32_t *positions; /* of each row in its sequence */

    /* Host, [count], or NULL unless decoding: the rows of the mixers' caches that hold each
     * sequence's earlier tokens. Its new tokens are stored in the rows after those. */
    const row_span *cached;
    /* Host, [count], in decoding: the row of the recurrent states that each sequence continues. */
    const int32_t *state_slots;

    /* Only PyTorch's batches have padding. Without any, both pointers are NULL. */
    int64_t unpadded_count;
    const int32_t *unpadded_rows;  /* [unpadded_count]: the rows that are not padding */
    const int32_t *unpadded_index; /* each row's index in that list, or NO_ROW for padding */
} sequences;
