/* Grouped-query causal self-attention with rotary positions.
 * T tokens, Q = heads * head_dim, K = kv_heads * head_dim, D model width. */
#include "layers/attention.h"

void attention_forward(const context *cx, const attention_spec *spec, const attention_params *p,
                       const sequences *s, tensor cache, tensor x, tensor skip, tensor y,
                       attention_saved *saved)
{
    const int64_t tokens = x.rows;
    const int64_t q_cols = spec->heads * spec->head_dim, k_cols = spec->kv_heads * spec->head_dim;
    const tensor qkv = take_tensor(cx->keep, tokens, q_cols + 2 * k_cols);
    COMPUTE(cx, linear, qkv, all_rows(x), one_matrix(p->qkv, 3), NO_TENSOR); /* [T,Q+2K] */
    COMPUTE(cx, rotate, tensor_cols(qkv, 0, q_cols + k_cols), s->angles, s->positions, false);

    tensor kv = tensor_cols(qkv, q_cols, 2 * k_cols);
    if (cache.data) {
        MOVE(cx, copy, tensor_rows(cache, s->past, tokens), kv);
        kv = tensor_rows(cache, 0, s->past + tokens);
    }
    const tensor out = take_tensor(cx->keep, tokens, q_cols);
    const tensor stats = take_tensor(cx->keep, tokens, 2 * spec->heads);
    *saved = (attention_saved){x,
                               qkv,
                               {spec->heads, spec->kv_heads, spec->head_dim, spec->window, s->count,
                                s->starts, s->past, tensor_cols(qkv, 0, q_cols),
                                tensor_cols(kv, 0, k_cols), tensor_cols(kv, k_cols, k_cols), out,
                                stats}};
    COMPUTE(cx, attention, &saved->problem);                            /* [T,Q] */
    COMPUTE(cx, linear, y, all_rows(out), one_matrix(p->out, 1), skip); /* [T,D] */
}

void attention_backward(const context *cx, const attention_params *p, const sequences *s,
                        const attention_saved *saved, tensor dy, tensor dx)
{
    const size_t mark = cx->work->used;
    const attention_problem *problem = &saved->problem;
    const int64_t q_cols = problem->q.cols, k_cols = problem->k.cols;
    const tensor dout = take_tensor(cx->work, dy.rows, q_cols);
    const tensor dqkv = take_tensor(cx->work, dy.rows, saved->qkv.cols);

    COMPUTE(cx, linear_gradient, one_matrix(p->out, 1), all_rows(dy), all_rows(problem->out),
            WHOLE_SHARE);
    COMPUTE(cx, linear_backward, dout, all_rows(dy), one_matrix(p->out, 1));
    COMPUTE(cx, attention_backward, problem, dout, tensor_cols(dqkv, 0, q_cols),
            tensor_cols(dqkv, q_cols, k_cols), tensor_cols(dqkv, q_cols + k_cols, k_cols));
    COMPUTE(cx, rotate, tensor_cols(dqkv, 0, q_cols + k_cols), s->angles, s->positions, true);
    COMPUTE(cx, linear_gradient, one_matrix(p->qkv, 3), all_rows(dqkv), all_rows(saved->x),
            WHOLE_SHARE);
    COMPUTE(cx, linear_backward, dx, all_rows(dqkv), one_matrix(p->qkv, 3));
    cx->work->used = mark;
}
