/* The image classifier's task: it embeds patches, and predicts each image's class from its class
 * token or from the mean of its rows. */
#include "model/task.h"

static block_spec encoder_block_at(const model_spec *spec, int64_t layer)
{
    const encoder_spec *e = spec->encoders.at;
    for (; layer >= e->layers; e++) layer -= e->layers;
    return e->block;
}

static int64_t tokens_per_image(const model_spec *spec)
{
    return image_tokens(&spec->image);
}

static int64_t position_table_cols(const model_spec *spec)
{
    return spec->encoders.at->positions.kind == POSITIONS_SINE ? spec->width : 0;
}

static input_embedding declare_embedding(param_scope scope, const model_spec *spec)
{
    const image_form *form = &spec->image;
    scope = scope_named(scope, "layers.0.");
    scope.init.by_fan_in = true;
    input_embedding e = {.patches =
                             linear_declare(scope, (linear_spec){.names = {"patches"},
                                                                 .outputs = {spec->width},
                                                                 .inputs = patch_size(form),
                                                                 .bias = true,
                                                                 .conv_kernel = form->kernel})};
    if (form->class_token)
        e.class_token = declare_vector(scope, "positions.class_token", "", spec->width, false);
    if (spec->encoders.at->positions.kind == POSITIONS_LEARNED)
        e.positions = declare_param(scope, (param_decl){.names = {"positions"},
                                                        .suffix = ".weight",
                                                        .outputs = {image_tokens(form)},
                                                        .inputs = spec->width,
                                                        .init = {INIT_NORMAL, spec->init_stddev}});
    return e;
}

static output_head declare_head(param_scope scope, const model_spec *spec, const input_embedding *e)
{
    (void)e;
    scope.init.by_fan_in = true;
    const norm_spec layer_norm = {LAYER_NORM, (float)spec->norm_eps};
    output_head h = {.norm = norm_declare(scope, "norm", layer_norm, spec->width),
                     .logit_scale = 1};
    h.projection =
        linear_declare(scope, (linear_spec){{"head"}, {spec->vocab}, spec->width, .bias = true});
    return h;
}

/* Selects the class token's row of each image. */
static tensor class_rows(const image_form *form, tensor t)
{
    const int64_t tokens = image_tokens(form);
    t.rows /= tokens;
    t.stride *= tokens;
    return t;
}

static void embed_patches(const model_spec *spec, const input_embedding *e, microbatch *mb)
{
    const context *cx = &mb->cx;
    const tensor x = tensor_cols(mb->x, 0, spec->width);
    mb->patches = alloc_tensor(cx->activations, x.rows, patch_size(&spec->image));
    MEMORY(cx, upload, mb->patches.data, mb->batch.patches,
           (size_t)(x.rows * mb->patches.cols) * sizeof(float));
    linear_forward(cx, dense(&e->patches), all_rows(mb->patches), NO_TENSOR, x);
    if (e->class_token) {
        const tensor rows = class_rows(&spec->image, x);
        tensor broadcast = e->class_token->value;
        broadcast.rows = rows.rows;
        broadcast.stride = 0;
        MEMORY(cx, copy, rows, broadcast);
    }
    if (e->positions || e->position_table.rows) {
        const tensor positions = alloc_tensor(cx->scratch, x.rows, x.cols);
        COMPUTE(cx, embed, positions, e->positions ? e->positions->value : e->position_table,
                mb->sequences.positions);
        add_in_place(cx, x, positions);
    }
    /* A reversible model's two streams start out equal. */
    if (mb->x.cols > x.cols) MEMORY(cx, copy, tensor_cols(mb->x, x.cols, x.cols), x);
}

static void embed_patches_backward(const model_spec *spec, const input_embedding *e,
                                   const microbatch *mb)
{
    const context *cx = &mb->cx;
    const tensor d = tensor_cols(mb->d, 0, spec->width);
    if (mb->d.cols > d.cols) add_in_place(cx, d, tensor_cols(mb->d, d.cols, d.cols));
    if (e->positions) {
        int32_t *workspace = alloc_integers(cx->scratch, e->positions->value.rows + d.rows);
        COMPUTE(cx, embed_gradient, e->positions, d, mb->sequences.positions, -1, workspace);
    }
    if (e->class_token) {
        const tensor rows = class_rows(&spec->image, d);
        COMPUTE(cx, sum_rows, e->class_token->grad, rows);
        scale_in_place(cx, rows, 0); /* these rows do not come from the patch embedding */
    }
    linear_param_grads(cx, dense(&e->patches), all_rows(d), all_rows(mb->patches));
}

static void mean_pooled_loss(const model_spec *spec, const output_head *h, microbatch *mb,
                             tensor normed, float scale, tensor dnormed, loss_totals *totals)
{
    const context *cx = &mb->cx;
    const int64_t tokens = tokens_per_image(spec), images = mb->batch.sequences;
    const tensor means = alloc_tensor(cx->scratch, images, normed.cols);
    const tensor dmeans = dnormed.data ? alloc_tensor(cx->scratch, images, normed.cols) : NO_TENSOR;
    const int32_t *rows = upload_integers(cx, cx->scratch, mb->batch.ids, normed.rows);
    COMPUTE(cx, combine, means, normed, rows, tokens, NO_TENSOR);
    scale_in_place(cx, means, 1 / (double)tokens);
    head_loss(h, mb, all_rows(means), scale, dmeans, totals);
    if (!dnormed.data) return;
    scale_in_place(cx, dmeans, 1 / (double)tokens);
    COMPUTE(cx, embed, dnormed, dmeans, mb->sequence_of);
}

/* A reversible model's output is the mean of its two streams. */
static tensor mean_of_streams(const context *cx, tensor y, int64_t width)
{
    if (y.cols == width) return y;
    const tensor mean = alloc_tensor(cx->scratch, y.rows, width);
    COMPUTE(cx, scale, mean, tensor_cols(y, 0, width), 1, tensor_cols(y, width, width));
    scale_in_place(cx, mean, 0.5);
    return mean;
}

static void classification_loss(const model_spec *spec, const output_head *h, microbatch *mb,
                                float scale, tensor dy, loss_totals *totals)
{
    const context *cx = &mb->cx;
    const bool by_token = spec->image.class_token;
    const tensor y = by_token ? class_rows(&spec->image, mb->y) : mb->y;
    norm_saved saved;
    const tensor normed = head_norm(cx, h, mean_of_streams(cx, y, spec->width), &saved);
    const tensor dnormed = dy.data ? alloc_tensor(cx->scratch, y.rows, spec->width) : NO_TENSOR;
    if (by_token)
        head_loss(h, mb, all_rows(normed), scale, dnormed, totals);
    else
        mean_pooled_loss(spec, h, mb, normed, scale, dnormed, totals);
    if (!dy.data) return;

    if (by_token) {
        MEMORY(cx, clear, dy.data, (size_t)(dy.rows * dy.cols) * sizeof(float));
        dy = class_rows(&spec->image, dy);
    }
    const tensor first = tensor_cols(dy, 0, spec->width);
    head_norm_backward(cx, h, &saved, dnormed, first);
    if (dy.cols == first.cols) return;
    scale_in_place(cx, first, 0.5);
    MEMORY(cx, copy, tensor_cols(dy, first.cols, first.cols), first);
}

const task image_classifier_task = {.input = INPUT_IMAGES,
                                    .classifies = true,
                                    .block_at = encoder_block_at,
                                    .fixed_length = tokens_per_image,
                                    .position_table_cols = position_table_cols,
                                    .declare_embedding = declare_embedding,
                                    .declare_head = declare_head,
                                    .embed = embed_patches,
                                    .embed_backward = embed_patches_backward,
                                    .compute_loss = classification_loss};
