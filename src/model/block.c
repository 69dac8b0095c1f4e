/* One transformer block. */
#include "model/block.h"

block_params block_params_of(const network *net, int64_t layer)
{
    const range held = experts_held(&net->placement.mesh, net->catalog.spec.moe.experts);
    return (block_params){
        .attention_norm = network_weight(net, ROLE_ATTENTION_NORM, layer, 0),
        .moe_norm = network_weight(net, ROLE_MOE_NORM, layer, 0),
        .attention = {network_weight(net, ROLE_QUERY, layer, 0),
                      network_weight(net, ROLE_ATTENTION_OUT, layer, 0)},
        .moe = {network_weight(net, ROLE_ROUTER, layer, 0),
                {(int)held.count, network_weight(net, ROLE_EXPERT_GATE, layer, held.begin),
                 network_weight(net, ROLE_EXPERT_DOWN, layer, held.begin)}},
    };
}

void block_forward(const context *cx, const model_spec *spec, const block_params *p,
                   const sequences *s, tensor cache, tensor x, tensor y, block_saved *saved)
{
    const float eps = (float)spec->norm_eps;
    const tensor for_attention = take_tensor(cx->keep, x.rows, x.cols);
    const tensor middle = take_tensor(cx->keep, x.rows, x.cols);
    const tensor for_moe = take_tensor(cx->keep, x.rows, x.cols);

    norm_forward(cx, eps, p->attention_norm, x, for_attention, &saved->attention_norm);
    attention_forward(cx, &spec->attention, &p->attention, s, cache, for_attention, x, middle,
                      &saved->attention);
    norm_forward(cx, eps, p->moe_norm, middle, for_moe, &saved->moe_norm);
    moe_forward(cx, &spec->moe, &p->moe, for_moe, middle, y, &saved->moe);
}

void block_replay(const context *cx, const model_spec *spec, const block_params *p,
                  const sequences *s, block_saved *saved)
{
    block_forward(cx, spec, p, s, NO_TENSOR, saved->attention_norm.x, NO_TENSOR, saved);
}

void block_backward(const context *cx, const model_spec *spec, const block_params *p,
                    const sequences *s, const block_saved *saved, tensor d)
{
    const size_t mark = cx->work->used;
    const tensor dnormed = take_tensor(cx->work, d.rows, d.cols);
    const tensor dmiddle = take_tensor(cx->work, d.rows, d.cols);

    moe_backward(cx, &spec->moe, &p->moe, &saved->moe, d, dnormed);
    norm_backward(cx, p->moe_norm, &saved->moe_norm, dnormed, d, dmiddle);
    attention_backward(cx, &p->attention, s, &saved->attention, dmiddle, dnormed);
    norm_backward(cx, p->attention_norm, &saved->attention_norm, dnormed, dmiddle, d);
    cx->work->used = mark;
}
