/* One transformer block. */
#include "model/block.h"

block_params block_params_of(const layer_spec *spec, const weight *const w[ROLE_COUNT],
                             int64_t held)
{
    const float eps = spec->norm_eps;
    block_params p = {
        *spec,
        {w[ROLE_ATTENTION_NORM], w[ROLE_ATTENTION_NORM_BIAS], eps},
        {w[ROLE_MLP_NORM], w[ROLE_MLP_NORM_BIAS], eps},
        {w[ROLE_CLOSING_NORM], w[ROLE_CLOSING_NORM_BIAS], eps},
        {with_biases(single_matrix(w[ROLE_QUERY], spec->joined_qkv ? 1 : 3), w[ROLE_QUERY_BIAS]),
         with_biases(single_matrix(w[ROLE_ATTENTION_OUT], 1), w[ROLE_ATTENTION_OUT_BIAS]),
         w[ROLE_QUERY_NORM], eps}};
    if (!spec->moe.experts) {
        p.mlp.expert = (experts_params){1,
                                        spec->activation,
                                        w[ROLE_MLP_GATE],
                                        w[ROLE_MLP_DOWN],
                                        w[ROLE_MLP_GATE_BIAS],
                                        w[ROLE_MLP_DOWN_BIAS],
                                        .dropout = spec->feed_dropout};
        return p;
    }
    p.mlp = (mlp_params){
        {spec->shared_hidden > 0, spec->activation, w[ROLE_SHARED_GATE], w[ROLE_SHARED_DOWN]},
        {w[ROLE_SHARED_ROUTER]}};
    p.moe = (moe_params){{w[ROLE_ROUTER], .selection_bias = w[ROLE_SELECTION_BIAS]},
                         {(int)held, spec->activation, w[ROLE_EXPERT_GATE], w[ROLE_EXPERT_DOWN],
                          w[ROLE_EXPERT_GATE_BIAS], w[ROLE_EXPERT_DOWN_BIAS],
                          .dropout = spec->feed_dropout}};
    return p;
}

static branch attention_branch(const context *cx, const block_params *p)
{
    return (branch){&p->spec, p->attention_norm, p->spec.residual_dropout,
                    rng_for(cx, SITE_AFTER_ATTENTION)};
}

static branch feed_branch(const context *cx, const block_params *p)
{
    return (branch){&p->spec, p->mlp_norm, p->spec.feed_dropout, rng_for(cx, SITE_AFTER_FEED)};
}

/* With one stream, both are all of t. */
static tensor stream_of(const block_params *p, tensor t, int which)
{
    return t.data && p->spec.two_streams ? tensor_cols(t, which * p->spec.width, p->spec.width) : t;
}

/* Padding is not routed, so that it takes no capacity and counts in no loss. The rows that are left
 * draw their noise and dropout by their new places, and so not alike in every batch. */
static tensor without_padding(const context *cx, const sequences *s, tensor t, arena *into)
{
    if (!s->real_rows) return t;
    const tensor real = alloc_tensor(into, s->real_count, t.cols);
    COMPUTE(cx, embed, real, t, s->real_rows);
    return real;
}

/* Where the routed rows of t go first. */
static tensor room_for_real(const context *cx, const sequences *s, tensor t)
{
    return s->real_rows && t.data ? alloc_tensor(cx->work, s->real_count, t.cols) : t;
}

static void feed_forward(const context *cx, const block_params *p, const sequences *s, tensor skip,
                         tensor y, block_saved *saved)
{
    const size_t mark = cx->work->used;
    const bool routed = p->spec.moe.experts;
    if (p->mlp.expert.count) {
        const tensor sum = routed && y.data ? alloc_tensor(cx->work, y.rows, y.cols) : y;
        mlp_forward(cx, &p->mlp, saved->second.input, skip, sum, &saved->mlp);
        skip = sum;
    }
    if (routed) {
        const tensor real = room_for_real(cx, s, y);
        moe_apply(cx, &p->spec.moe, &p->moe, s->real_rows ? NO_TENSOR : skip, real, &saved->moe);
        if (s->real_rows && y.data) COMPUTE(cx, combine, y, real, s->real_places, 1, skip);
    }
    cx->work->used = mark;
}

static void feed_backward(const context *cx, const block_params *p, const sequences *s,
                          const block_saved *saved, tensor dy, tensor dx)
{
    if (!p->spec.moe.experts) {
        mlp_backward(cx, &p->mlp, &saved->mlp, dy, dx);
        return;
    }
    const size_t mark = cx->work->used;
    const tensor real = room_for_real(cx, s, dx);
    moe_backward(cx, &p->spec.moe, &p->moe, &saved->moe, without_padding(cx, s, dy, cx->work),
                 real);
    if (s->real_rows) COMPUTE(cx, combine, dx, real, s->real_places, 1, NO_TENSOR);
    if (p->mlp.expert.count) {
        const tensor through_shared = alloc_tensor(cx->work, dx.rows, dx.cols);
        mlp_backward(cx, &p->mlp, &saved->mlp, dy, through_shared);
        COMPUTE(cx, scale, dx, through_shared, 1, dx);
    }
    cx->work->used = mark;
}

void block_route(const context *cx, const block_params *p, const sequences *s, tensor cache,
                 tensor x, block_saved *saved)
{
    const branch first = attention_branch(cx, p), second = feed_branch(cx, p);
    saved->x = x;
    saved->middle = alloc_tensor(cx->keep, x.rows, p->spec.width);
    branch_open(cx, &first, stream_of(p, x, 1), stream_of(p, x, 0), &saved->first);
    const tensor result = branch_result(cx, &first, &saved->first, saved->middle);
    attention_forward(cx, &p->spec.attention, &p->attention, s, cache, saved->first.input,
                      branch_skip(&first, &saved->first), result, &saved->attention);
    branch_close(cx, &first, result, saved->middle, &saved->first);

    branch_open(cx, &second, saved->middle,
                p->spec.two_streams ? stream_of(p, x, 1) : saved->middle, &saved->second);
    if (p->spec.moe.experts)
        moe_route(cx, &p->spec.moe, &p->moe, without_padding(cx, s, saved->second.input, cx->keep),
                  &saved->moe);
}

void block_apply(const context *cx, const block_params *p, const sequences *s, tensor y,
                 block_saved *saved)
{
    const branch second = feed_branch(cx, p);
    const tensor middle = saved->middle;
    const size_t mark = cx->work->used;
    /* Even with no y, a norm at the end has to see its input. */
    const bool ends_in_norm = p->spec.closing_norm || p->spec.norm_place != NORM_BEFORE;
    if (!y.data && ends_in_norm) y = alloc_tensor(cx->work, saved->x.rows, saved->x.cols);
    const tensor end = p->spec.closing_norm ? alloc_tensor(cx->keep, middle.rows, middle.cols)
                                            : stream_of(p, y, 1);

    const tensor result = branch_result(cx, &second, &saved->second, end);
    feed_forward(cx, p, s, branch_skip(&second, &saved->second), result, saved);
    if (y.data) branch_close(cx, &second, result, end, &saved->second);
    if (p->spec.closing_norm) norm_forward(cx, p->closing_norm, end, y, &saved->closing_norm);
    if (p->spec.two_streams && y.data) MOVE(cx, copy, stream_of(p, y, 0), middle);
    cx->work->used = mark;
}

void block_forward(const context *cx, const block_params *p, const sequences *s, tensor cache,
                   tensor x, tensor y, block_saved *saved)
{
    block_route(cx, p, s, cache, x, saved);
    block_apply(cx, p, s, y, saved);
}

void block_replay(const context *cx, const block_params *p, const sequences *s, block_saved *saved)
{
    block_forward(cx, p, s, NO_TENSOR, saved->x, NO_TENSOR, saved);
}

void block_backward(const context *cx, const block_params *p, const sequences *s,
                    const block_saved *saved, tensor d)
{
    const branch first = attention_branch(cx, p), second = feed_branch(cx, p);
    const size_t mark = cx->work->used;
    const tensor dinput = alloc_tensor(cx->work, d.rows, p->spec.width);
    const tensor d0 = stream_of(p, d, 0), d1 = stream_of(p, d, 1);
    if (p->spec.closing_norm) {
        norm_backward(cx, p->closing_norm, &saved->closing_norm, d, NO_TENSOR, dinput);
        MOVE(cx, copy, d, dinput);
    }

    const size_t before_branch = cx->work->used;
    feed_backward(cx, p, s, saved, branch_close_backward(cx, &second, &saved->second, d1), dinput);
    branch_open_backward(cx, &second, &saved->second, dinput, d0);
    cx->work->used = before_branch;
    attention_backward(cx, &p->spec.attention, &p->attention, s, &saved->attention,
                       branch_close_backward(cx, &first, &saved->first, d0), dinput);
    branch_open_backward(cx, &first, &saved->first, dinput, d1);
    cx->work->used = mark;
}
