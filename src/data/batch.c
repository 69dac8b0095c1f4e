/* A micro-batch on the host. */
#include "data/batch.h"

#include <stdlib.h>

moiety_status batch_init(batch *b, int64_t sequences, int64_t tokens, moiety_error *err)
{
    *b = (batch){.starts = calloc((size_t)(sequences + 1 + 3 * tokens), sizeof(int32_t))};
    if (!b->starts) return FAIL_MEMORY(err);
    b->ids = b->starts + sequences + 1;
    b->targets = b->ids + tokens;
    b->positions = b->targets + tokens;
    return MOIETY_OK;
}

void batch_free(batch *b)
{
    free(b->starts);
    *b = (batch){0};
}

void batch_clear(batch *b, int64_t past)
{
    b->sequences = b->tokens = 0;
    b->past = past;
}

int64_t batch_add(batch *b, int64_t length)
{
    const int64_t row = b->tokens;
    for (int64_t i = 0; i < length; i++) b->positions[row + i] = (int32_t)(b->past + i);
    b->tokens += length;
    b->starts[++b->sequences] = (int32_t)b->tokens;
    return row;
}
