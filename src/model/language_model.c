/* The language model's task: it embeds tokens, and predicts the next token at each position. */
#include "model/task.h"

static block_spec decoder_block_at(const model_spec *spec, int64_t layer)
{
    const family *f = spec->family;
    block_spec b = {.width = spec->width,
                    .norm = {f->norm, (float)spec->norm_eps},
                    .norm_place = f->norm_place,
                    .has_layer_scalar = f->layer_scalar,
                    .branch_scale = (float)spec->branch_scale,
                    .residual_scale = 1,
                    .mixer = spec->mixers[spec->layer_types[layer]],
                    .ffn = {spec->dense_mlp},
                    .init = {spec->init_stddev}};
    if (layer_is_routed(spec, layer))
        b.ffn = (ffn_spec){.mlp = spec->shared_expert,
                           .moe = spec->moe,
                           .is_parallel = f->moe.shared_expert == SHARED_EXPERT_PARALLEL,
                           .norm_eps = b.norm.eps};
    return b;
}

static int64_t none(const model_spec *spec)
{
    (void)spec;
    return 0;
}

static input_embedding declare_embedding(param_scope scope, const model_spec *spec)
{
    const initializer init = {INIT_NORMAL, spec->init_stddev,
                              .scaled_rows = {spec->pad_id, spec->pad_id >= 0}, .row_factor = 0};
    return (input_embedding){.tokens =
                                 declare_param(scope, (param_decl){.names = {"model.embed_tokens"},
                                                                   .suffix = ".weight",
                                                                   .outputs = {spec->vocab},
                                                                   .inputs = spec->width,
                                                                   .init = init,
                                                                   .reads_any_dtype = true})};
}

static output_head declare_head(param_scope scope, const model_spec *spec, const input_embedding *e)
{
    scope.init.stddev = spec->init_stddev;
    const norm_spec rms = {spec->family->norm, (float)spec->norm_eps};
    output_head h = {.norm = norm_declare(scope, "model.norm", rms, spec->width),
                     .projection = {.weights = e->tokens, .parts = 1},
                     .logit_scale = spec->logit_scale,
                     .logit_cap = (float)spec->logit_cap};
    if (!spec->tied)
        h.projection =
            linear_declare(scope, (linear_spec){{"lm_head"}, {spec->vocab}, spec->width});
    return h;
}

static void embed_tokens(const model_spec *spec, const input_embedding *e, microbatch *mb)
{
    const context *cx = &mb->cx;
    mb->ids = upload_integers(cx, cx->activations, mb->batch.ids, mb->batch.tokens);
    COMPUTE(cx, embed, mb->x, e->tokens->value, mb->ids);
    scale_in_place(cx, mb->x, spec->embedding_scale);
}

static void embed_tokens_backward(const model_spec *spec, const input_embedding *e,
                                  const microbatch *mb)
{
    const context *cx = &mb->cx;
    scale_in_place(cx, mb->d, spec->embedding_scale);
    int32_t *workspace = alloc_integers(cx->scratch, spec->vocab + mb->d.rows);
    COMPUTE(cx, embed_gradient, e->tokens, mb->d, mb->ids, (int32_t)spec->pad_id, workspace);
}

/* Only the tokens that have a target go through the output projection. */
static void next_token_loss(const model_spec *spec, const output_head *h, microbatch *mb,
                            float scale, tensor dy, loss_totals *totals)
{
    const context *cx = &mb->cx;
    const batch *b = &mb->batch;
    const bool all_have_targets = b->scored == b->tokens;
    norm_saved saved;
    const tensor normed = head_norm(cx, h, mb->y, &saved);
    const tensor dnormed = dy.data ? alloc_tensor(cx->scratch, b->tokens, spec->width) : NO_TENSOR;
    const int32_t *target_rows = upload_integers(cx, cx->scratch, b->scored_rows, b->scored);
    const int32_t *target_of_row = upload_integers(cx, cx->scratch, b->target_of_row, b->tokens);
    if (all_have_targets) {
        head_loss(h, mb, all_rows(normed), scale, dnormed, totals);
    } else {
        /* dy briefly holds a row for each target, and those rows are then scattered. */
        head_loss(h, mb, (indexed_rows){normed, target_rows}, scale, dy, totals);
        if (dy.data) COMPUTE(cx, combine, dnormed, dy, target_of_row, 1, NO_TENSOR);
    }
    if (dy.data) head_norm_backward(cx, h, &saved, dnormed, dy);
}

const task language_model_task = {.input = INPUT_TEXT,
                                  .tied_embedding_name = "model.embed_tokens.weight",
                                  .tied_head_name = "lm_head.weight",
                                  .block_at = decoder_block_at,
                                  .fixed_length = none,
                                  .position_table_cols = none,
                                  .declare_embedding = declare_embedding,
                                  .declare_head = declare_head,
                                  .embed = embed_tokens,
                                  .embed_backward = embed_tokens_backward,
                                  .compute_loss = next_token_loss};
