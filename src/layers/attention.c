/* Grouped-query self-attention.
 * T tokens, Q = heads * head_dim, K = kv_heads * head_dim, D model width. */
#include "layers/attention.h"

/* The queries' and the keys' columns of a tensor that starts with them. */
static tensor part_of(const attention_spec *spec, tensor t, int part)
{
    const int64_t q_cols = spec->heads * spec->head_dim;
    return part == 0 ? tensor_cols(t, 0, q_cols)
                     : tensor_cols(t, q_cols, spec->kv_heads * spec->head_dim);
}

static norm_params norm_of(const attention_params *p, int part)
{
    return (norm_params){&p->norms[part], .eps = p->norm_eps};
}

void attention_forward(const context *cx, const attention_spec *spec, const attention_params *p,
                       const sequences *s, tensor cache, tensor x, tensor skip, tensor y,
                       attention_saved *saved)
{
    const int64_t tokens = x.rows;
    const int64_t q_cols = spec->heads * spec->head_dim, k_cols = spec->kv_heads * spec->head_dim;
    const tensor qkv = alloc_tensor(cx->keep, tokens, q_cols + 2 * k_cols);
    profile_section(cx->dev, SECTION_PROJECTIONS);
    COMPUTE(cx, linear, qkv, all_rows(x), p->qkv, NO_TENSOR); /* [T,Q+2K] */
    const tensor qk = p->norms ? alloc_tensor(cx->keep, tokens, q_cols + k_cols)
                               : tensor_cols(qkv, 0, q_cols + k_cols);
    for (int i = 0; p->norms && i < 2; i++)
        norm_forward(cx, norm_of(p, i), part_of(spec, qkv, i), part_of(spec, qk, i),
                     &saved->norms[i]);
    profile_section(cx->dev, SECTION_ATTENTION);
    if (s->angles.cols) COMPUTE(cx, apply_rope, qk, spec->head_dim, s->angles, s->positions, false);

    tensor kv[] = {part_of(spec, qk, 1), tensor_cols(qkv, q_cols + k_cols, k_cols)};
    for (int64_t i = 0; cache.data && i < 2; i++) {
        const tensor all = tensor_cols(tensor_rows(cache, 0, s->past + tokens), i * k_cols, k_cols);
        MOVE(cx, copy, tensor_rows(all, s->past, tokens), kv[i]);
        kv[i] = all;
    }
    const tensor out = alloc_tensor(cx->keep, tokens, q_cols);
    const tensor stats = alloc_tensor(cx->keep, tokens, 2 * spec->heads);
    saved->x = x;
    saved->problem = (attention_problem){spec->heads,
                                         spec->kv_heads,
                                         spec->head_dim,
                                         spec->window,
                                         s->count,
                                         s->starts,
                                         s->past,
                                         part_of(spec, qk, 0),
                                         kv[0],
                                         kv[1],
                                         out,
                                         stats,
                                         spec->scale,
                                         spec->bidirectional,
                                         s->real_places,
                                         spec->dropout,
                                         rng_for(cx, SITE_PROBABILITIES)};
    COMPUTE(cx, attention, &saved->problem); /* [T,Q] */
    profile_section(cx->dev, SECTION_PROJECTIONS);
    COMPUTE(cx, linear, y, all_rows(out), p->out, skip); /* [T,D] */
}

void attention_backward(const context *cx, const attention_spec *spec, const attention_params *p,
                        const sequences *s, const attention_saved *saved, tensor dy, tensor dx)
{
    const size_t mark = cx->work->used;
    const attention_problem *problem = &saved->problem;
    const int64_t q_cols = problem->q.cols, k_cols = problem->k.cols;
    const tensor dout = alloc_tensor(cx->work, dy.rows, q_cols);
    const tensor dqkv = alloc_tensor(cx->work, dy.rows, q_cols + 2 * k_cols);
    const tensor dqk = p->norms ? alloc_tensor(cx->work, dy.rows, q_cols + k_cols)
                                : tensor_cols(dqkv, 0, q_cols + k_cols);

    profile_section(cx->dev, SECTION_PROJECTIONS);
    put_gradients(cx, p->out, all_rows(dy), all_rows(problem->out), p->fills_sinks);
    COMPUTE(cx, linear_backward, dout, all_rows(dy), p->out);
    profile_section(cx->dev, SECTION_ATTENTION);
    COMPUTE(cx, attention_backward, problem, dout, part_of(spec, dqk, 0), part_of(spec, dqk, 1),
            tensor_cols(dqkv, q_cols + k_cols, k_cols));
    if (s->angles.cols) COMPUTE(cx, apply_rope, dqk, spec->head_dim, s->angles, s->positions, true);
    for (int i = 0; p->norms && i < 2; i++)
        norm_backward(cx, norm_of(p, i), &saved->norms[i], part_of(spec, dqk, i), NO_TENSOR,
                      part_of(spec, dqkv, i));
    profile_section(cx->dev, SECTION_PROJECTIONS);
    put_gradients(cx, p->qkv, all_rows(dqkv), all_rows(saved->x), p->fills_sinks);
    COMPUTE(cx, linear_backward, dx, all_rows(dqkv), p->qkv);
    cx->work->used = mark;
}
