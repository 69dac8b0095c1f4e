/* Translates the settings and tensors of a py_layer into a block's spec and parameters. */
#include "layer_weights.h"

#include "model/encoder_spec.h"

#include <math.h>

enum { BLOCK_WEIGHTS = 10, ROUTER_WEIGHTS = 6, WEIGHTS_PER_EXPERT = 6 };

size_t layer_weight_count(int64_t local_experts)
{
    return BLOCK_WEIGHTS + ROUTER_WEIGHTS + WEIGHTS_PER_EXPERT * ((size_t)local_experts + 1);
}

/* Writes a view of each of the `count` matrices in a stacked tensor to `*next`, and advances it.
 * Returns the first view, or NULL if the layer does not have the tensor. */
static const weight *unstack(weight **next, py_tensor p, int64_t count, int64_t rows, int64_t cols)
{
    if (!p.value) return NULL;
    const weight *first = *next;
    const tensor stacked = tensor_of(p.value, p.type, count * rows, cols);
    for (int64_t i = 0; i < count; i++)
        *(*next)++ = (weight){tensor_rows(stacked, i * rows, rows),
                              {.fp32 = p.grad ? p.grad + i * rows * cols : NULL}};
    return first;
}

typedef struct {
    int64_t matrices, parts, outputs, inputs;
    bool transposed;
} linear_shape;

/* Python does not zero the gradient of a weight matrix, so the backward pass overwrites it. */
static linear_params linear_of(weight **next, py_tensor weights, py_tensor biases,
                               linear_shape shape)
{
    const int64_t count = shape.matrices * shape.parts;
    linear_params p = {
        .parts = (int)shape.parts, .overwrites_grads = true, .transposed = shape.transposed};
    p.weights = shape.transposed ? unstack(next, weights, count, shape.inputs, shape.outputs)
                                 : unstack(next, weights, count, shape.outputs, shape.inputs);
    p.biases = unstack(next, biases, count, 1, shape.outputs);
    return p;
}

static norm_params norm_of(weight **next, py_tensor gain, py_tensor bias, const block_spec *spec)
{
    norm_params p = {.gain = unstack(next, gain, 1, 1, spec->width), .eps = spec->norm.eps};
    p.bias = unstack(next, bias, 1, 1, spec->width);
    return p;
}

static router_params router_of(weight **next, const py_layer *c)
{
    const int64_t inputs = c->logits.value ? c->experts : c->width;
    router_params p = {.linear = linear_of(next, c->router, c->router_bias,
                                           (linear_shape){1, 1, c->router_rows, inputs})};
    p.linear.overwrites_grads = false; /* Python zeroes the router's gradients. */
    p.selection_bias = unstack(next, c->selection_bias, 1, 1, c->experts);
    p.expert_scales = unstack(next, c->expert_scales, 1, 1, c->experts);
    p.cosine.anchors = unstack(next, c->anchors, 1, c->experts, c->router_rows);
    p.cosine.temperature = unstack(next, c->temperature, 1, 1, 1);
    return p;
}

static router_spec router_spec_of(const py_layer *c)
{
    return (router_spec){.top_k = c->top_k,
                         .scoring = {c->sigmoid, c->normalize, (float)c->scale, c->groups,
                                     c->top_groups, c->groups_by_best},
                         .has_selection_bias = c->selection_bias.value,
                         .training = {.capacity_factor = c->capacity_factor,
                                      .by_priority = c->by_priority,
                                      .noise = c->noise,
                                      .jitter = c->jitter,
                                      .computes_z_loss = true}};
}

static void describe_ffn(block *b, weight **next, const py_layer *c, int64_t local_experts)
{
    const experts_spec spec = {.hidden = c->hidden,
                               .activation = (activation)c->activation,
                               .bias = c->up_bias.value,
                               .dropout = c->heads ? (float)c->ffn_dropout : 0,
                               .alpha = (float)c->alpha,
                               .limit = (float)c->limit};
    const int64_t count = max_i64(local_experts, 1); /* A dense MLP is one expert. */
    experts_params p;
    p.up = linear_of(next, c->up, c->up_bias,
                     (linear_shape){count, up_parts(&spec), up_outputs(&spec) / up_parts(&spec),
                                    c->width, c->transposed});
    p.down = linear_of(next, c->down, c->down_bias,
                       (linear_shape){count, 1, c->width, c->hidden, c->transposed});
    if (c->experts) {
        b->spec.ffn.moe = (moe_spec){c->experts, router_spec_of(c), spec};
        b->ffn.moe = (moe_params){router_of(next, c), p};
    } else {
        b->spec.ffn.mlp.expert = spec;
        b->ffn.mlp.expert = p;
    }
}

static block_spec block_spec_of(const py_layer *c)
{
    const int64_t head_dim = c->width / c->heads;
    block_spec spec = encoder_block(c->width);
    spec.reversible = c->reversible;
    spec.norm_place = (norm_place)c->norm_place;
    spec.final_norm = c->final_norm.value;
    spec.residual_scale = (float)c->residual_scale;
    spec.mixer.attention = (attention_spec){.heads = c->heads,
                                            .kv_heads = c->heads,
                                            .head_dim = head_dim,
                                            .window = c->window,
                                            .scale = 1 / sqrtf((float)head_dim),
                                            .bidirectional = c->bidirectional,
                                            .dropout = (float)c->attention_dropout,
                                            .rope = default_rope(c->rotary ? head_dim : 0),
                                            .fused_qkv = true};
    spec.mixer_dropout = (float)c->residual_dropout;
    spec.ffn_dropout = (float)c->ffn_dropout;
    return spec;
}

block describe_layer(const py_layer *c, int64_t local_experts, weight *weights)
{
    weight **next = &weights;
    block b = {0};
    if (c->heads) {
        const int64_t width = c->width;
        b.spec = block_spec_of(c);
        b.mixer.spec = b.spec.mixer;
        attention_params *attention = &b.mixer.params.attention;
        attention->qkv =
            linear_of(next, c->qkv, c->qkv_bias, (linear_shape){1, 1, 3 * width, width});
        attention->out = linear_of(next, c->out, c->out_bias, (linear_shape){1, 1, width, width});
        b.mixer_norms[0] = norm_of(next, c->attention_norm, c->attention_norm_bias, &b.spec);
        b.ffn_norms[0] = norm_of(next, c->mlp_norm, c->mlp_norm_bias, &b.spec);
        b.final_norm = norm_of(next, c->final_norm, c->final_norm_bias, &b.spec);
    }
    describe_ffn(&b, next, c, local_experts);
    return b;
}
