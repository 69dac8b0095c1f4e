/* One transformer block. */
#include "model/block.h"

block block_declare(param_scope scope, const block_spec *spec)
{
    const int64_t width = spec->width;
    block b = {.spec = *spec, .mixer = {spec->mixer}};
    scope.init = spec->init;
    b.mixer_norms[0] = norm_declare(scope, "input_layernorm", spec->norm, width);
    b.mixer.params = methods_of(&spec->mixer)->declare(scope, &spec->mixer, width, spec->norm.eps);
    const norm_params next = norm_declare(scope, "post_attention_layernorm", spec->norm, width);
    if (spec->norm_place == NORM_AROUND) {
        b.mixer_norms[1] = next;
        b.ffn_norms[0] = norm_declare(scope, "pre_feedforward_layernorm", spec->norm, width);
        b.ffn_norms[1] = norm_declare(scope, "post_feedforward_layernorm", spec->norm, width);
    } else {
        b.ffn_norms[0] = next;
    }
    if (spec->has_layer_scalar)
        b.layer_scalar = declare_param(scope, (param_decl){.names = {"layer_scalar"},
                                                           .suffix = "",
                                                           .outputs = {1},
                                                           .init = {INIT_ONES},
                                                           .group = GROUP_BUFFER});
    if (spec->final_norm) b.final_norm = norm_declare(scope, "final_layernorm", spec->norm, width);
    b.ffn = ffn_declare(scope, &spec->ffn, width);
    return b;
}

void block_disable_dropout(block *b)
{
    methods_of(&b->mixer.spec)->disable_dropout(&b->mixer.spec);
    b->spec.mixer_dropout = b->spec.ffn_dropout = 0;
    b->spec.ffn.mlp.expert.dropout = b->spec.ffn.moe.expert.dropout = 0;
}

static branch mixer_branch(const context *cx, const block *b)
{
    return (branch){&b->spec, b->mixer_norms, b->spec.mixer_dropout,
                    rng_for(cx, RNG_MIXER_OUTPUT_DROPOUT)};
}

static branch ffn_branch(const context *cx, const block *b)
{
    return (branch){&b->spec, b->ffn_norms, b->spec.ffn_dropout,
                    rng_for(cx, RNG_FFN_OUTPUT_DROPOUT)};
}

/* Returns stream 0 or 1 of a reversible block's rows. In any other block both are all of `t`. */
static tensor stream_of(const block *b, tensor t, int stream)
{
    return t.data && b->spec.reversible ? tensor_cols(t, stream * b->spec.width, b->spec.width) : t;
}

void block_route(const context *cx, const block *b, const sequences *s, tensor x,
                 block_saved *saved)
{
    const branch first = mixer_branch(cx, b), second = ffn_branch(cx, b);
    saved->x = x;
    saved->after_mixer = alloc_tensor(cx->activations, x.rows, b->spec.width);
    branch_begin(cx, &first, stream_of(b, x, 1), stream_of(b, x, 0), &saved->mixer_branch);
    const tensor output = branch_output(cx, &first, &saved->mixer_branch, saved->after_mixer);
    const tensor residual = branch_fused_residual(&first, &saved->mixer_branch);
    methods_of(&b->mixer.spec)
        ->forward(cx, &b->mixer, s, saved->mixer_branch.input, residual, output, &saved->mixer);
    branch_end(cx, &first, output, saved->after_mixer, &saved->mixer_branch);

    branch_begin(cx, &second, saved->after_mixer,
                 b->spec.reversible ? stream_of(b, x, 1) : saved->after_mixer, &saved->ffn_branch);
    ffn_route(cx, &b->spec.ffn, &b->ffn, s, saved->ffn_branch.input, saved->after_mixer,
              &saved->ffn);
}

void block_apply(const context *cx, const block *b, const sequences *s, tensor y,
                 block_saved *saved)
{
    const block_spec *spec = &b->spec;
    const branch second = ffn_branch(cx, b);
    const size_t mark = cx->scratch->used;
    if (!y.data && block_ends_in_norm(spec))
        y = alloc_tensor(cx->scratch, saved->x.rows, saved->x.cols);
    const tensor after_ffn = spec->final_norm
                                 ? alloc_tensor(cx->activations, saved->x.rows, spec->width)
                                 : stream_of(b, y, 1);

    const tensor output = branch_output(cx, &second, &saved->ffn_branch, after_ffn);
    const tensor residual = branch_fused_residual(&second, &saved->ffn_branch);
    ffn_apply(cx, &spec->ffn, &b->ffn, s, residual, output, &saved->ffn);
    if (y.data) branch_end(cx, &second, output, after_ffn, &saved->ffn_branch);
    if (spec->final_norm) norm_forward(cx, b->final_norm, after_ffn, y, &saved->final_norm);
    if (b->layer_scalar && y.data) COMPUTE(cx, scale_by, y, b->layer_scalar->value.data);
    if (spec->reversible && y.data) MEMORY(cx, copy, stream_of(b, y, 0), saved->after_mixer);
    cx->scratch->used = mark;
}

void block_ffn_backward(const context *cx, const block *b, const sequences *s,
                        const block_saved *saved, tensor d)
{
    const branch second = ffn_branch(cx, b);
    const size_t mark = cx->scratch->used;
    const tensor dinput = alloc_tensor(cx->scratch, d.rows, b->spec.width);
    const tensor d0 = stream_of(b, d, 0), d1 = stream_of(b, d, 1);
    if (b->layer_scalar) COMPUTE(cx, scale_by, d, b->layer_scalar->value.data);
    if (b->spec.final_norm) {
        norm_backward(cx, b->final_norm, &saved->final_norm, d, NO_TENSOR, dinput);
        MEMORY(cx, copy, d, dinput);
    }
    const tensor doutput = branch_end_backward(cx, &second, &saved->ffn_branch, d1);
    ffn_backward(cx, &b->spec.ffn, &b->ffn, s, &saved->ffn, doutput, dinput, d0);
    branch_begin_backward(cx, &second, &saved->ffn_branch, dinput, d0);
    cx->scratch->used = mark;
}

void block_mixer_backward(const context *cx, const block *b, const sequences *s,
                          const block_saved *saved, tensor d)
{
    const branch first = mixer_branch(cx, b);
    const size_t mark = cx->scratch->used;
    const tensor dinput = alloc_tensor(cx->scratch, d.rows, b->spec.width);
    const tensor doutput =
        branch_end_backward(cx, &first, &saved->mixer_branch, stream_of(b, d, 0));
    methods_of(&b->mixer.spec)->backward(cx, &b->mixer, s, &saved->mixer, doutput, dinput);
    branch_begin_backward(cx, &first, &saved->mixer_branch, dinput, stream_of(b, d, 1));
    cx->scratch->used = mark;
}
