/* One transformer block. */
#include "model/block.h"

block_params block_params_of(const network *net, int64_t layer)
{
    const model_spec *spec = &net->catalog.spec;
    const bool routed = layer_is_routed(spec, layer);
    const range held = experts_held(&net->placement.mesh, spec->moe.experts);
    const weight *w[ROLE_COUNT] = {0};
    for (tensor_role role = ROLE_ATTENTION_NORM; role <= ROLE_EXPERT_DOWN; role++)
        w[role] = network_weight(net, role, layer, role >= ROLE_EXPERT_GATE ? held.begin : 0);

    block_params p = {
        (float)spec->norm_eps,
        (float)spec->branch_scale,
        w[ROLE_ATTENTION_NORM],
        w[ROLE_MLP_NORM],
        spec->attention,
        {with_biases(one_matrix(w[ROLE_QUERY], 3), w[ROLE_QUERY_BIAS]),
         with_biases(one_matrix(w[ROLE_ATTENTION_OUT], 1), w[ROLE_ATTENTION_OUT_BIAS]),
         w[ROLE_QUERY_NORM], (float)spec->norm_eps}};
    p.attention_spec.window = layer_window(spec, layer);
    if (!routed) {
        p.mlp.expert = (experts_params){1,
                                        ACTIVATION_SWIGLU,
                                        w[ROLE_MLP_GATE],
                                        w[ROLE_MLP_DOWN],
                                        w[ROLE_MLP_GATE_BIAS],
                                        w[ROLE_MLP_DOWN_BIAS]};
        return p;
    }
    p.mlp = (mlp_params){
        {spec->shared_hidden > 0, ACTIVATION_SWIGLU, w[ROLE_SHARED_GATE], w[ROLE_SHARED_DOWN]},
        {w[ROLE_SHARED_ROUTER]}};
    p.moe_spec = spec->moe;
    p.moe = (moe_params){
        {w[ROLE_ROUTER], .selection_bias = w[ROLE_SELECTION_BIAS]},
        {(int)held.count, ACTIVATION_SWIGLU, w[ROLE_EXPERT_GATE], w[ROLE_EXPERT_DOWN]}};
    return p;
}

/* A branch adds its own skip in its last product, unless it has to be scaled first. */
static tensor skip_within(const block_params *p, tensor skip)
{
    return p->branch_scale == 1 ? skip : NO_TENSOR;
}

static void end_branch(const context *cx, const block_params *p, tensor skip, tensor y)
{
    if (p->branch_scale != 1 && y.data) COMPUTE(cx, scale, y, y, p->branch_scale, skip);
}

/* `room` is none unless the branch is scaled. */
static tensor into_branch(const context *cx, const block_params *p, tensor d, tensor room)
{
    if (!room.data) return d;
    COMPUTE(cx, scale, room, d, p->branch_scale, NO_TENSOR);
    return room;
}

static void feed_forward(const context *cx, const block_params *p, tensor x, tensor skip, tensor y,
                         block_saved *saved)
{
    const size_t mark = cx->work->used;
    if (p->mlp.expert.count) {
        const tensor sum =
            p->moe_spec.experts && y.data ? take_tensor(cx->work, y.rows, y.cols) : y;
        mlp_forward(cx, &p->mlp, x, skip, sum, &saved->mlp);
        skip = sum;
    }
    if (p->moe_spec.experts) moe_forward(cx, &p->moe_spec, &p->moe, x, skip, y, &saved->moe);
    cx->work->used = mark;
}

static void feed_backward(const context *cx, const block_params *p, const block_saved *saved,
                          tensor dy, tensor dx)
{
    if (!p->moe_spec.experts) {
        mlp_backward(cx, &p->mlp, &saved->mlp, dy, dx);
        return;
    }
    moe_backward(cx, &p->moe_spec, &p->moe, &saved->moe, dy, dx);
    if (!p->mlp.expert.count) return;
    const size_t mark = cx->work->used;
    const tensor through_shared = take_tensor(cx->work, dx.rows, dx.cols);
    mlp_backward(cx, &p->mlp, &saved->mlp, dy, through_shared);
    COMPUTE(cx, scale, dx, through_shared, 1, dx);
    cx->work->used = mark;
}

void block_forward(const context *cx, const block_params *p, const sequences *s, tensor cache,
                   tensor x, tensor y, block_saved *saved)
{
    const tensor for_attention = take_tensor(cx->keep, x.rows, x.cols);
    const tensor middle = take_tensor(cx->keep, x.rows, x.cols);
    const tensor for_mlp = take_tensor(cx->keep, x.rows, x.cols);

    norm_forward(cx, p->norm_eps, p->attention_norm, x, for_attention, &saved->attention_norm);
    attention_forward(cx, &p->attention_spec, &p->attention, s, cache, for_attention,
                      skip_within(p, x), middle, &saved->attention);
    end_branch(cx, p, x, middle);
    norm_forward(cx, p->norm_eps, p->mlp_norm, middle, for_mlp, &saved->mlp_norm);
    feed_forward(cx, p, for_mlp, skip_within(p, middle), y, saved);
    end_branch(cx, p, middle, y);
}

void block_replay(const context *cx, const block_params *p, const sequences *s, block_saved *saved)
{
    block_forward(cx, p, s, NO_TENSOR, saved->attention_norm.x, NO_TENSOR, saved);
}

void block_backward(const context *cx, const block_params *p, const sequences *s,
                    const block_saved *saved, tensor d)
{
    const size_t mark = cx->work->used;
    const tensor dnormed = take_tensor(cx->work, d.rows, d.cols);
    const tensor dmiddle = take_tensor(cx->work, d.rows, d.cols);
    const tensor room = p->branch_scale == 1 ? NO_TENSOR : take_tensor(cx->work, d.rows, d.cols);

    feed_backward(cx, p, saved, into_branch(cx, p, d, room), dnormed);
    norm_backward(cx, p->mlp_norm, &saved->mlp_norm, dnormed, d, dmiddle);
    attention_backward(cx, &p->attention_spec, &p->attention, s, &saved->attention,
                       into_branch(cx, p, dmiddle, room), dnormed);
    norm_backward(cx, p->attention_norm, &saved->attention_norm, dnormed, dmiddle, d);
    cx->work->used = mark;
}
