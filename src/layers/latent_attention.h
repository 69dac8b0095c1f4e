/* Multi-head latent attention (MLA). Each token has one low-rank latent, from which a projection
 * makes all heads' keys and values, and one RoPE key, which all heads' keys end in. */
#pragma once

#include "layers/linear.h"
#include "layers/norm.h"
#include "layers/rope.h"
#include "layers/sequences.h"

typedef struct {
    int64_t heads;
    int64_t query_rank; /* of the queries' own latent; 0: one projection makes the queries */
    int64_t kv_rank;
    /* A query or a key has `nope_dim` elements without RoPE, and then `rope.width` with it. */
    int64_t nope_dim, value_dim;
    rope_spec rope;
    bool interleaves_rope;
    float scale;    /* of the scores */
    float dropout;  /* of the attention probabilities */
    float norm_eps; /* of the latents' RMSNorms */
    bool bias;      /* in the projections that make the latents, and in the output projection */
} latent_spec;

typedef struct {
    linear_params q_down; /* only with a query_rank, like q_norm */
    norm_params q_norm;
    linear_params q_up;
    linear_params kv_down; /* makes the latent, and then the RoPE key */
    norm_params kv_norm;
    linear_params kv_up, out;
} latent_params;

/* What a layer keeps from one micro-batch to the next. */
typedef struct {
    tensor rope_table; /* [positions, rope.width] */
    /* In decoding, [cache rows, latent_cache_cols]: each token's normalized latent, and then its
     * rotated RoPE key. Otherwise it is NO_TENSOR. */
    tensor latents;
} latent_cache;

typedef struct {
    tensor x;
    tensor q_input, latent; /* the inputs of q_up and of kv_up */
    norm_saved q_norm, kv_norm;
    attention_problem problem;
} latent_saved;

static inline int64_t latent_cache_cols(const latent_spec *spec)
{
    return spec->kv_rank + spec->rope.width;
}

latent_params latent_declare(param_scope scope, const latent_spec *spec, int64_t width);

/* y = attention(x) + residual. With `s->cached`, it appends each sequence's new latents to its rows
 * of the cache, and attends to all of them. There is then no backward pass. */
void latent_forward(const context *cx, const latent_spec *spec, const latent_params *p,
                    const latent_cache *cache, const sequences *s, tensor x, tensor residual,
                    tensor y, latent_saved *saved);

void latent_backward(const context *cx, const latent_spec *spec, const latent_params *p,
                     const latent_cache *cache, const sequences *s, const latent_saved *saved,
                     tensor dy, tensor dx);

/* Counts a token's multiply-adds in the forward pass, in sequences of this length. */
double latent_multiply_adds(const latent_spec *spec, int64_t width, int64_t length);
