/* One MoE layer by itself, forward and backward, for the Python tests to load. It has the options
 * that no family's checkpoint has room for: biases, plain activations and the cosine gate. */
#include "layers/balance.h"
#include "layers/moe.h"

#include <stdlib.h>

enum { MOST_EXPERTS = 16, ARENA_BYTES = 1 << 20 };

/* Values and their gradient, which is added to. Both are NULL for a tensor that is left out. */
typedef struct {
    float *value, *grad;
} pair;

typedef struct {
    int64_t tokens, width, hidden, experts, top_k, router_rows;
    int64_t activation, normalise, by_priority;
    double capacity_factor, balance_weight;
    pair x, y; /* the gradient of y is given */
    pair router, router_bias, anchors, temperature, up, up_bias, down, down_bias;
    double balance_loss;
    int64_t dropped;
} layer_case;

/* Cuts a pair into `count` weights. */
static const weight *cut(weight *into, pair p, int64_t count, int64_t rows, int64_t cols)
{
    for (int64_t i = 0; p.value && i < count; i++)
        into[i] = (weight){tensor_at(p.value + i * rows * cols, rows, cols),
                           {.plain = p.grad + i * rows * cols}};
    return p.value ? into : NULL;
}

static void run(layer_case *c, const context *cx, const moe_spec *spec, moe_saved *saved)
{
    weight w[8][MOST_EXPERTS];
    const int64_t n = c->experts;
    const moe_params p = {
        {cut(w[0], c->router, 1, c->router_rows, c->width),
         cut(w[1], c->router_bias, 1, 1, c->router_rows),
         NULL,
         {cut(w[2], c->anchors, 1, n, c->router_rows), cut(w[3], c->temperature, 1, 1, 1)}},
        {(int)n, (activation)c->activation, cut(w[4], c->up, n, c->hidden, c->width),
         cut(w[5], c->down, n, c->width, c->hidden), cut(w[6], c->up_bias, n, 1, c->hidden),
         cut(w[7], c->down_bias, n, 1, c->width)}};
    moe_forward(cx, spec, &p, tensor_at(c->x.value, c->tokens, c->width), NO_TENSOR,
                tensor_at(c->y.value, c->tokens, c->width), saved);
    const balance b = {BALANCE_FIRST_CHOICE, 1, n, c->top_k, c->tokens, NULL, c->balance_weight};
    c->balance_loss = balance_layer(&b, saved->load, saved->pressure.probs);
    c->dropped = c->tokens * c->top_k - saved->dispatch.home_rows;
    moe_backward(cx, spec, &p, saved, tensor_at(c->y.grad, c->tokens, c->width),
                 tensor_at(c->x.grad, c->tokens, c->width));
}

MOIETY_API moiety_status run_layer(layer_case *c);

moiety_status run_layer(layer_case *c)
{
    const moe_spec spec = {c->experts,
                           c->top_k,
                           c->hidden,
                           {false, c->normalise, 1},
                           {c->capacity_factor, c->by_priority}};
    const mesh alone = ALONE;
    arena keep = {malloc(ARENA_BYTES), ARENA_BYTES}, work = {malloc(ARENA_BYTES), ARENA_BYTES};
    context cx = {NULL, &keep, &work, &alone};
    moe_saved saved;
    moiety_status status = moe_saved_init(&saved, &spec, &alone, NULL);
    if (!keep.memory || !work.memory || c->experts > MOST_EXPERTS) status = MOIETY_NO_MEMORY;
    if (!status) status = cpu_open(&cx.dev, 2, NULL, NULL);
    if (!status) run(c, &cx, &spec, &saved);
    moe_saved_free(&saved);
    device_close(cx.dev);
    free(keep.memory);
    free(work.memory);
    return status;
}
