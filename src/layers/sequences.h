/* How a micro-batch's rows form sequences. The sequences are concatenated, one token per row. */
#pragma once

#include <stdint.h>

typedef struct {
    int64_t count;
    int64_t past;             /* in decoding, the tokens that are in the cache already */
    const int32_t *starts;    /* host, [count + 1]: the first row of each sequence */
    const int32_t *positions; /* of each row in its sequence */

    /* Only PyTorch's batches have padding. Without any, both pointers are NULL. */
    int64_t unpadded_count;
    const int32_t *unpadded_rows;  /* [unpadded_count]: the rows that are not padding */
    const int32_t *unpadded_index; /* each row's index in that list, or NO_ROW for padding */
} sequences;
