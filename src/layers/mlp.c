/* One expert that takes every token. Its gate is a router with nothing else to choose. */
#include "layers/mlp.h"

void mlp_forward(const context *cx, const mlp_params *p, tensor x, tensor skip, tensor y,
                 mlp_saved *saved)
{
    expert_rows rows = {x.rows, all_rows(x), .sources = 1, .keys = rng_for(cx, SITE_HIDDEN)};
    if (p->gate.matrix) {
        router_forward(cx, &p->gate, 1, (scoring){.sigmoid = true, .scale = 1},
                       &(router_training){0}, x, NULL, &saved->gate);
        rows.gate = saved->gate.routing.row_gate;
    }
    experts_forward(cx, &p->expert, rows, skip, y, NULL, &saved->expert);
}

void mlp_backward(const context *cx, const mlp_params *p, const mlp_saved *saved, tensor dy,
                  tensor dx)
{
    const size_t mark = cx->work->used;
    float *dgate = p->gate.matrix ? alloc_floats(cx->work, dy.rows) : NULL;
    experts_backward(cx, &p->expert, &saved->expert, all_rows(dy), dx, dgate, NULL);
    if (p->gate.matrix) {
        const tensor through_gate = alloc_tensor(cx->work, dx.rows, dx.cols);
        router_backward(cx, &p->gate, &saved->gate, dgate, (router_loss_grad){0}, through_gate);
        COMPUTE(cx, scale, dx, through_gate, 1, dx);
    }
    cx->work->used = mark;
}
