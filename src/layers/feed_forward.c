/* A block's feed-forward part.
 *
 * Padding is not routed, so it takes no capacity and counts in no auxiliary loss. The RNG keys of
 * the remaining rows use their indices after compaction, which depend on the batch's padding. */
#include "layers/feed_forward.h"

#include "layers/parallel_ffn.h"

static bool has_mlp(const ffn_spec *spec)
{
    return spec->mlp.expert.hidden > 0;
}

static bool has_moe(const ffn_spec *spec)
{
    return spec->moe.experts > 0;
}

ffn_params ffn_declare(param_scope scope, const ffn_spec *spec, int64_t width)
{
    ffn_params p = {0};
    if (has_mlp(spec)) p.mlp = mlp_declare(scope, &spec->mlp, width, has_moe(spec));
    if (has_moe(spec)) p.moe = moe_declare(scope, &spec->moe, width);
    if (spec->is_parallel) parallel_ffn_declare_norms(scope, spec, width, &p);
    return p;
}

static tensor remove_padding(const context *cx, const sequences *s, tensor t, arena *into)
{
    if (!s->unpadded_rows) return t;
    const tensor unpadded = alloc_typed(into, t.type, s->unpadded_count, t.cols);
    COMPUTE(cx, combine, unpadded, t, s->unpadded_rows, 1, NO_TENSOR);
    return unpadded;
}

/* Returns where the MoE layer writes its rows of `t`. Without padding that is `t` itself. */
static tensor unpadded_output(const context *cx, const sequences *s, tensor t)
{
    return s->unpadded_rows && t.data ? alloc_tensor(cx->scratch, s->unpadded_count, t.cols) : t;
}

void ffn_route(const context *cx, const ffn_spec *spec, const ffn_params *p, const sequences *s,
               tensor x, tensor stream, ffn_saved *saved)
{
    saved->x = x;
    if (spec->is_parallel)
        parallel_ffn_route(cx, spec, p, stream, saved);
    else if (has_moe(spec))
        moe_route(cx, &spec->moe, &p->moe, remove_padding(cx, s, x, cx->activations), NO_TENSOR,
                  &saved->moe);
}

void ffn_apply(const context *cx, const ffn_spec *spec, const ffn_params *p, const sequences *s,
               tensor residual, tensor y, ffn_saved *saved)
{
    if (spec->is_parallel) {
        parallel_ffn_apply(cx, spec, p, residual, y, saved);
        return;
    }
    const size_t mark = cx->scratch->used;
    if (has_mlp(spec)) {
        const tensor sum = has_moe(spec) && y.data ? alloc_tensor(cx->scratch, y.rows, y.cols) : y;
        mlp_forward(cx, &spec->mlp, &p->mlp, saved->x, residual, sum, &saved->mlp);
        residual = sum;
    }
    if (has_moe(spec)) {
        const bool padded = s->unpadded_rows;
        const tensor out = unpadded_output(cx, s, y);
        moe_apply(cx, &spec->moe, &p->moe, padded ? NO_TENSOR : residual, out, &saved->moe);
        if (padded && y.data) COMPUTE(cx, combine, y, out, s->unpadded_index, 1, residual);
    }
    cx->scratch->used = mark;
}

void ffn_backward(const context *cx, const ffn_spec *spec, const ffn_params *p, const sequences *s,
                  const ffn_saved *saved, tensor dy, tensor dx, tensor dstream)
{
    if (spec->is_parallel) {
        parallel_ffn_backward(cx, spec, p, saved, dy, dx, dstream);
        return;
    }
    if (!has_moe(spec)) {
        mlp_backward(cx, &spec->mlp, &p->mlp, &saved->mlp, dy, dx);
        return;
    }
    const size_t mark = cx->scratch->used;
    const tensor dinput = unpadded_output(cx, s, dx);
    moe_backward(cx, &spec->moe, &p->moe, &saved->moe, remove_padding(cx, s, dy, cx->scratch),
                 dinput, NO_TENSOR);
    if (s->unpadded_rows) COMPUTE(cx, combine, dx, dinput, s->unpadded_index, 1, NO_TENSOR);
    if (has_mlp(spec)) {
        const tensor dx_of_shared = alloc_tensor(cx->scratch, dx.rows, dx.cols);
        mlp_backward(cx, &spec->mlp, &p->mlp, &saved->mlp, dy, dx_of_shared);
        add_in_place(cx, dx, dx_of_shared);
    }
    cx->scratch->used = mark;
}
