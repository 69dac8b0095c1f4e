/* The front of a stack: the embedding of tokens, or of patches with their positions. */
#include "model/ends.h"

static matrices patch_matrix(const stack *s)
{
    return with_biases(single_matrix(end_weight(s, ROLE_EMBEDDING), 1),
                       end_weight(s, ROLE_EMBEDDING_BIAS));
}

static void patches_forward(const stack *s, pass *p, tensor x)
{
    const context *cx = &p->cx;
    const image_form *form = &s->net->param_table.spec.image;
    p->patches = alloc_tensor(cx->keep, x.rows, patch_size(form));
    MOVE(cx, upload, p->patches.data, p->batch.patches,
         (size_t)(x.rows * p->patches.cols) * sizeof(float));
    COMPUTE(cx, linear, x, all_rows(p->patches), patch_matrix(s), NO_TENSOR);
    if (form->class_token) {
        const tensor rows = class_rows(form, x), token = end_weight(s, ROLE_CLASS_TOKEN)->value;
        MOVE(cx, copy, rows, ((tensor){token.data, rows.rows, token.cols, .stride = 0}));
    }

    const weight *learned = end_weight(s, ROLE_POSITIONS);
    if (!learned && !s->sines.rows) return;
    const tensor positions = alloc_tensor(cx->work, x.rows, x.cols);
    COMPUTE(cx, embed, positions, learned ? learned->value : s->sines, p->sequences.positions);
    COMPUTE(cx, scale, x, positions, 1, x);
}

static void patches_backward(const stack *s, const pass *p, tensor d)
{
    const context *cx = &p->cx;
    const image_form *form = &s->net->param_table.spec.image;
    const weight *learned = end_weight(s, ROLE_POSITIONS);
    if (learned) {
        int32_t *work = alloc_integers(cx->work, learned->value.rows + d.rows);
        COMPUTE(cx, embed_gradient, learned, d, p->sequences.positions, -1, work);
    }
    if (form->class_token) {
        COMPUTE(cx, sum_rows, end_weight(s, ROLE_CLASS_TOKEN)->grad, class_rows(form, d));
        scale_in_place(cx, class_rows(form, d), 0); /* no patch lies behind these */
    }
    add_gradients(cx, patch_matrix(s), all_rows(d), all_rows(p->patches));
}

void front_forward(const stack *s, pass *p)
{
    const context *cx = &p->cx;
    const model_spec *spec = &s->net->param_table.spec;
    const weight *table = end_weight(s, ROLE_EMBEDDING);
    const tensor x = tensor_cols(p->x, 0, spec->width);
    const size_t mark = cx->work->used;
    profile_section(cx->dev, SECTION_EMBEDDING);
    unshard_weights(s, table, table, VALUES);
    if (is_classifier(spec)) {
        patches_forward(s, p, x);
    } else {
        p->ids = upload_integers(cx, cx->keep, p->batch.ids, p->batch.tokens);
        COMPUTE(cx, embed, x, table->value, p->ids);
    }
    reshard_weights(s);
    scale_in_place(cx, x, spec->embedding_scale);
    if (p->x.cols > x.cols) MOVE(cx, copy, tensor_cols(p->x, x.cols, x.cols), x);
    cx->work->used = mark;
}

void front_backward(const stack *s, const pass *p)
{
    const context *cx = &p->cx;
    const model_spec *spec = &s->net->param_table.spec;
    const weight *table = end_weight(s, ROLE_EMBEDDING);
    const tensor d = tensor_cols(p->d, 0, spec->width);
    const size_t mark = cx->work->used;
    profile_section(cx->dev, SECTION_EMBEDDING);
    if (p->d.cols > d.cols) COMPUTE(cx, scale, d, tensor_cols(p->d, d.cols, d.cols), 1, d);
    scale_in_place(cx, d, spec->embedding_scale);
    unshard_weights(s, table, table, SINKS);
    if (is_classifier(spec)) {
        patches_backward(s, p, d);
    } else {
        int32_t *work = alloc_integers(cx->work, spec->vocab + d.rows);
        COMPUTE(cx, embed_gradient, table, d, p->ids, (int32_t)spec->pad_id, work);
    }
    reshard_weights(s);
    cx->work->used = mark;
}
