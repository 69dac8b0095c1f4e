/* Grouped-query self-attention, causal or not, with or without rotary positions. */
#pragma once

#include "layers/norm.h"

typedef struct {
    int64_t heads, kv_heads, head_dim;
    int64_t window; /* 0: none */
    float scale;    /* of the scores */
    bool bidirectional;
    float dropout; /* of the probabilities */
} attention_spec;

typedef struct {
    matrices qkv, out;   /* the first gives queries, keys and values, in that order */
    const weight *norms; /* [2]: the gains of queries and of keys, before they turn; or NULL */
    float norm_eps;
    bool fills_sinks; /* as for put_gradients */
} attention_params;

/* How a micro-batch's rows form sequences. */
typedef struct {
    int64_t count, past;
    const int32_t *starts;    /* host, [count + 1] */
    const int32_t *positions; /* of each row */
    tensor angles;            /* from rope_fill; with no columns, nothing turns */

    /* Unless NULL, some rows are padding. These are the others, and each row's place among those or
     * NO_ROW. */
    const int32_t *real_rows, *real_places;
    int64_t real_count;
} sequences;

typedef struct {
    tensor x;
    norm_saved norms[2];
    attention_problem problem;
} attention_saved;

/* Columns of a key-value cache. */
static inline int64_t attention_cache_cols(const attention_spec *spec)
{
    return 2 * spec->kv_heads * spec->head_dim;
}

/* y = attention(x) + skip. With a `cache`, which may be none, the new keys and values are stored
 * after its first `past` rows, and all of those are attended to; there is then no backward pass. */
void attention_forward(const context *cx, const attention_spec *spec, const attention_params *p,
                       const sequences *s, tensor cache, tensor x, tensor skip, tensor y,
                       attention_saved *saved);

void attention_backward(const context *cx, const attention_spec *spec, const attention_params *p,
                        const sequences *s, const attention_saved *saved, tensor dy, tensor dx);
