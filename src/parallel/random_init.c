/* Random initialization, for a model that has no starting weights. */
#include "parallel/flat_buffer.h"

#include "model/param_names.h"

static void fill_with_ones(device *dev, slice part)
{
    float ones[SUMS_BLOCK];
    for (int i = 0; i < SUMS_BLOCK; i++) ones[i] = 1;
    for (int64_t done = 0; done < part.count; done += SUMS_BLOCK)
        dev->memory->upload(dev, (float *)part.data + done, ones,
                            (size_t)min_i64(SUMS_BLOCK, part.count - done) * sizeof *ones);
}

static void scale_rows(device *dev, const param_info *param, slice part)
{
    const initializer *init = &param->decl->init;
    const range scaled = {init->scaled_rows.begin * param->cols,
                          init->scaled_rows.count * param->cols};
    const range local = range_overlap((range){part.begin, part.count}, scaled);
    if (local.count == 0) return;
    const tensor values =
        tensor_at((float *)part.data + (local.begin - part.begin), 1, local.count);
    if (init->row_factor == 0) /* multiplying would leave negative zeros */
        dev->memory->clear(dev, values.data, (size_t)local.count * sizeof(float));
    else
        dev->ops->scale(dev, values, values, (float)init->row_factor, NO_TENSOR);
}

void flat_buffer_init_random(const flat_buffer *f, uint64_t seed)
{
    const param_table *params = f->plan->params;
    device *dev = f->memory.dev;
    for (int64_t i = 0; i < params->count; i++) {
        const param_info *param = &params->entries[i];
        const initializer *init = &param->decl->init;
        const slice part = flat_buffer_slice(f, i, OWNED);
        if (part.count == 0) continue;
        if (init->kind == INIT_ONES) fill_with_ones(dev, part);
        if (init->kind != INIT_NORMAL) continue;
        const int64_t offset_in_saved =
            (i - params_saved_with(params, i).begin) * param_size(param);
        dev->ops->fill_normal(dev, part.data, part.count,
                              random_key_for(seed, param_saved_name(params, i).text),
                              offset_in_saved + part.begin, init->stddev);
        scale_rows(dev, param, part);
    }
}
