/* Rows as they travel between ranks. Each has a token's vector and then a few 32-bit fields, such
 * as its gate, so that all of it goes in one message. */
#pragma once

#include "layers/dispatcher.h"

typedef struct {
    dtype type;     /* of the vector: fp32 or bf16 */
    int64_t width;  /* of the vector, which may be 0 */
    int64_t fields; /* 32-bit words */
} row_format;

typedef struct {
    row_format format;
    tensor words; /* whole rows, as floats */
} packed_rows;

static inline int64_t vector_words(row_format format)
{
    return ceil_div((int64_t)dtype_bytes(format.type, format.width), sizeof(float));
}

/* A row is a multiple of 16 bytes, which is the alignment that a GPU's GEMMs want. */
static inline size_t row_bytes(row_format format)
{
    return (size_t)round_up(vector_words(format) + format.fields, 4) * sizeof(float);
}

static inline packed_rows alloc_packed(arena *a, row_format format, int64_t rows)
{
    return (packed_rows){format,
                         alloc_tensor(a, rows, (int64_t)(row_bytes(format) / sizeof(float)))};
}

static inline packed_rows packed_part(packed_rows p, int64_t first, int64_t count)
{
    return (packed_rows){p.format, tensor_rows(p.words, first, count)};
}

static inline tensor packed_vectors(packed_rows p)
{
    const int64_t per_word = p.format.type == DTYPE_F32 ? 1 : 2;
    return (tensor){p.words.data, p.words.rows, p.format.width, p.words.stride * per_word,
                    p.format.type};
}

static inline tensor packed_fields(packed_rows p, int64_t first, int64_t count)
{
    return tensor_cols(p.words, vector_words(p.format) + first, count);
}

/* Copies fields bit for bit: to[i] = from[index[i]], or from[i] if `index` is NULL. Fields may be
 * indices, so it does so even on a cancelled device. */
void move_fields(const context *cx, tensor to, tensor from, const int32_t *index);

/* A chunk's rows arrive sorted by source, and its experts need them sorted by expert. These two
 * return device arrays in scratch memory: for each row in expert order its place of arrival, and
 * the inverse. */
const int32_t *arrival_of_each_row(const context *cx, const chunk_round *r,
                                   const expert_chunk *experts);
const int32_t *row_of_each_arrival(const context *cx, const chunk_round *r,
                                   const expert_chunk *experts);
