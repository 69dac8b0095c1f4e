/* Counting the multiply-adds of training from the parameter table. */
#include "train/step_work.h"

token_work work_per_token(const param_table *params, range layers, int64_t length, bool recompute)
{
    const model_spec *s = &params->spec;
    const double passes = recompute ? 4 : 3, top_k = (double)s->moe.router.top_k;
    const int64_t head = head_entry(params);
    token_work work = {.head = (params->entries[head].frozen ? 2 : 3) * (double)s->width *
                               (double)s->vocab};
    for (int64_t i = layers.begin; i < range_end(layers); i++) {
        const block_spec b = block_at(s, i);
        work.dense += passes * (methods_of(&b.mixer)->multiply_adds(&b.mixer, s->width, length) +
                                experts_multiply_adds(&b.ffn.mlp.expert, s->width));
        work.experts += passes * (double)b.ffn.moe.router.top_k *
                        experts_multiply_adds(&b.ffn.moe.expert, s->width);
    }
    for (const param_decl *d = params->decls; d < params->decls + params->decl_count; d++) {
        const bool is_counted = d->projection && d->projection != PROJECTION_ROUTER;
        if (!(is_counted || d->factor) || d->module.layer < layers.begin ||
            d->module.layer >= range_end(layers))
            continue;
        for (int part = 0; part < d->parts; part++) {
            const param_info *p = &params->entries[d->tensors.begin + part];
            const double change = (d->factor ? passes : -p->frozen) * (double)param_size(p);
            *(d->experts ? &work.experts : &work.dense) += d->experts ? top_k * change : change;
        }
    }
    return work;
}
