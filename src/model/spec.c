/* From the description of a model to those of its layers. */
#include "model/spec.h"

const encoder_spec *encoder_with(const model_spec *spec, int64_t layer)
{
    const encoder_spec *e = spec->encoders.at;
    for (; layer >= e->layers; e++) layer -= e->layers;
    return e;
}

layer_spec layer_at(const model_spec *spec, int64_t layer)
{
    if (is_classifier(spec)) return encoder_with(spec, layer)->layer;
    layer_spec l = {.width = spec->width,
                    .norm_eps = (float)spec->norm_eps,
                    .branch_scale = (float)spec->branch_scale,
                    .skip_scale = 1,
                    .attention = spec->attention,
                    .rope_cols = rope_cols(&spec->rope),
                    .qk_norm = spec->qk_norm,
                    .qkv_bias = spec->qkv_bias,
                    .out_bias = spec->out_bias,
                    .activation = ACTIVATION_SWIGLU};
    if (spec->traits[layer] & LAYER_NO_WINDOW) l.attention.window = 0;
    if (layer_is_routed(spec, layer)) {
        l.moe = spec->moe;
        l.shared_hidden = spec->shared_hidden;
        l.shared_gated = spec->shared_gated;
    } else {
        l.mlp_hidden = spec->mlp_hidden;
        l.mlp_bias = spec->mlp_bias;
    }
    return l;
}

range angle_cols(const model_spec *spec, int64_t layer)
{
    if (!is_classifier(spec)) return (range){0, rope_cols(&spec->rope)};
    const encoder_spec *own = encoder_with(spec, layer);
    range cols = {0, own->layer.rope_cols};
    for (const encoder_spec *e = spec->encoders.at; e < own; e++) cols.begin += e->layer.rope_cols;
    return cols;
}
