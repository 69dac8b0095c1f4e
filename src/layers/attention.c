/* Grouped-query self-attention.
 * T tokens, Q = heads * head_dim, K = kv_heads * head_dim, D model width. */
#include "layers/attention.h"

#include <math.h>

enum { QUERIES, KEYS };

static int64_t q_cols(const attention_spec *spec)
{
    return spec->heads * spec->head_dim;
}

static int64_t k_cols(const attention_spec *spec)
{
    return spec->kv_heads * spec->head_dim;
}

/* Selects the QUERIES or the KEYS of a tensor whose columns start with both. */
static tensor q_or_k(const attention_spec *spec, tensor t, int which)
{
    return which == QUERIES ? tensor_cols(t, 0, q_cols(spec))
                            : tensor_cols(t, q_cols(spec), k_cols(spec));
}

/* Initializes as xFormers does: Xavier, with the value rows scaled by DeepNorm's gain. */
static initializer fused_qkv_initializer(init_scheme scheme, const attention_spec *spec,
                                         int64_t width)
{
    if (!scheme.by_fan_in) return (initializer){INIT_NORMAL, scheme.stddev};
    return (initializer){
        .kind = INIT_NORMAL,
        .stddev = sqrt(0.5 / (double)width),
        .scaled_rows = {q_cols(spec) + k_cols(spec), scheme.deepnorm_gain == 0 ? 0 : k_cols(spec)},
        .row_factor = scheme.deepnorm_gain * sqrt(2)};
}

attention_params attention_declare(param_scope scope, const attention_spec *spec, int64_t width,
                                   float norm_eps)
{
    scope = scope_named(scope, "self_attn.");
    scope.projection = PROJECTION_ATTENTION;
    const int64_t q = q_cols(spec), k = k_cols(spec);
    const initializer fused_init = fused_qkv_initializer(scope.init, spec, width);
    const linear_spec fused = {
        {"qkv_proj"}, {q + 2 * k}, width, spec->qkv_bias, .init = &fused_init};
    const linear_spec separate = {{"q_proj", "k_proj", "v_proj"}, {q, k, k}, width, spec->qkv_bias};
    attention_params p = {.qkv = linear_declare(scope, spec->fused_qkv ? fused : separate)};
    if (spec->qk_norm != QK_NORM_NONE) {
        const norm_spec rms = {RMS_NORM, norm_eps};
        const bool each_head = spec->qk_norm == QK_NORM_EACH_HEAD;
        p.qk_norms[QUERIES] = norm_declare(scope, "q_norm", rms, each_head ? spec->head_dim : q);
        p.qk_norms[KEYS] = norm_declare(scope, "k_norm", rms, each_head ? spec->head_dim : k);
    }
    p.out = linear_declare(scope, (linear_spec){{"o_proj"}, {width}, q, spec->out_bias});
    return p;
}

/* Stores new keys or values in their columns of the KV cache, and returns those columns. */
static tensor append_to_cache(const context *cx, const sequences *s, tensor cache, tensor fresh)
{
    for (int64_t i = 0; cx->dev && i < s->count; i++) {
        const tensor rows = tensor_rows(fresh, s->starts[i], s->starts[i + 1] - s->starts[i]);
        MEMORY(cx, copy, tensor_rows(cache, s->cached[i].begin + s->cached[i].count, rows.rows),
               rows);
    }
    return cache;
}

void attention_forward(const context *cx, const attention_spec *spec, const attention_params *p,
                       const attention_cache *cache, const sequences *s, tensor x, tensor residual,
                       tensor y, attention_saved *saved)
{
    const int64_t tokens = x.rows, q = q_cols(spec), k = k_cols(spec);
    const bool has_norms = spec->qk_norm != QK_NORM_NONE;
    const tensor qkv = alloc_activation(cx, cx->activations, tokens, q + 2 * k);
    profile_section(cx->dev, SECTION_PROJECTIONS);
    linear_forward(cx, dense(&p->qkv), all_rows(x), NO_TENSOR, qkv); /* [T,Q+2K] */
    const tensor qk = has_norms ? alloc_activation(cx, cx->activations, tokens, q + k)
                                : tensor_cols(qkv, 0, q + k);
    for (int i = QUERIES; has_norms && i <= KEYS; i++)
        norm_forward(cx, p->qk_norms[i], q_or_k(spec, qkv, i), q_or_k(spec, qk, i),
                     &saved->qk_norms[i]);
    profile_section(cx->dev, SECTION_ATTENTION);
    if (spec->rope.width)
        COMPUTE(cx, apply_rope, qk, (rope_layout){spec->head_dim}, cache->rope_table, s->positions,
                false);

    tensor keys = q_or_k(spec, qk, KEYS), values = tensor_cols(qkv, q + k, k);
    if (s->cached) {
        keys = append_to_cache(cx, s, tensor_cols(cache->kv_cache, 0, k), keys);
        values = append_to_cache(cx, s, tensor_cols(cache->kv_cache, k, k), values);
    }
    const tensor out = alloc_activation(cx, cx->activations, tokens, q);
    const tensor stats = alloc_tensor(cx->activations, tokens, 2 * spec->heads);
    saved->x = x;
    saved->problem = (attention_problem){.heads = spec->heads,
                                         .kv_heads = spec->kv_heads,
                                         .head_dim = spec->head_dim,
                                         .window = spec->window,
                                         .sequences = s->count,
                                         .starts = s->starts,
                                         .cached = s->cached,
                                         .q = q_or_k(spec, qk, QUERIES),
                                         .k = keys,
                                         .v = values,
                                         .out = out,
                                         .stats = stats,
                                         .scale = spec->scale,
                                         .bidirectional = spec->bidirectional,
                                         .key_padding_mask = s->unpadded_index,
                                         .dropout = spec->dropout,
                                         .keys = rng_for(cx, RNG_ATTENTION_DROPOUT)};
    COMPUTE(cx, attention, &saved->problem); /* [T,Q] */
    profile_section(cx->dev, SECTION_PROJECTIONS);
    linear_forward(cx, dense(&p->out), all_rows(out), residual, y); /* [T,D] */
}

void attention_backward(const context *cx, const attention_spec *spec, const attention_params *p,
                        const attention_cache *cache, const sequences *s,
                        const attention_saved *saved, tensor dy, tensor dx)
{
    const size_t mark = cx->scratch->used;
    const int64_t tokens = dy.rows, q = q_cols(spec), k = k_cols(spec);
    const bool has_norms = spec->qk_norm != QK_NORM_NONE;
    const tensor dout = alloc_activation(cx, cx->scratch, tokens, q);
    const tensor dqkv = alloc_tensor(cx->scratch, tokens, q + 2 * k);
    const tensor dqk =
        has_norms ? alloc_tensor(cx->scratch, tokens, q + k) : tensor_cols(dqkv, 0, q + k);

    profile_section(cx->dev, SECTION_PROJECTIONS);
    linear_backward(cx, &p->out, dy, saved->problem.out, dout);
    profile_section(cx->dev, SECTION_ATTENTION);
    COMPUTE(cx, attention_backward, &saved->problem, dout, q_or_k(spec, dqk, QUERIES),
            q_or_k(spec, dqk, KEYS), tensor_cols(dqkv, q + k, k));
    if (spec->rope.width)
        COMPUTE(cx, apply_rope, dqk, (rope_layout){spec->head_dim}, cache->rope_table, s->positions,
                true);
    for (int i = QUERIES; has_norms && i <= KEYS; i++)
        norm_backward(cx, p->qk_norms[i], &saved->qk_norms[i], q_or_k(spec, dqk, i), NO_TENSOR,
                      q_or_k(spec, dqkv, i));
    profile_section(cx->dev, SECTION_PROJECTIONS);
    linear_backward(cx, &p->qkv, dqkv, saved->x, dx);
    cx->scratch->used = mark;
}

double attention_multiply_adds(const attention_spec *spec, int64_t width, int64_t length)
{
    /* Twice the mean number of keys that a query sees: once for the scores, once for the values. */
    const int64_t keys =
        (1 + spec->bidirectional) * (spec->window ? min_i64(2 * spec->window, length) : length);
    const double projections = 2 * (double)width * (double)(spec->heads + spec->kv_heads);
    return (double)spec->head_dim * (projections + (double)(spec->heads * keys));
}
