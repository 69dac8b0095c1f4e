/* Random initialization, for a model that has no starting weights. */
#include "parallel/flat_buffer.h"

#include "base/pinned_math.h"
#include "model/param_names.h"

#include <stdlib.h>

static void fill_with_ones(device *dev, slice part)
{
    float ones[SUMS_BLOCK];
    for (int i = 0; i < SUMS_BLOCK; i++) ones[i] = 1;
    for (int64_t done = 0; done < part.count; done += SUMS_BLOCK)
        dev->memory->upload(dev, (float *)part.data + done, ones,
                            (size_t)min_i64(SUMS_BLOCK, part.count - done) * sizeof *ones);
}

static void draw_logs(const flat_buffer *f, int64_t index, slice part, uint64_t seed)
{
    const initializer *init = &f->plan->params->entries[index].decl->init;
    const random_key key = random_key_for(seed, param_saved_name(f->plan->params, index).text);
    for (int64_t i = 0; i < part.count; i++) {
        const double uniform = random_uniform(key, (uint64_t)(part.begin + i));
        const float value = (float)pinned_log(init->low + (init->high - init->low) * uniform);
        f->memory.dev->memory->upload(f->memory.dev, (float *)part.data + i, &value, sizeof value);
    }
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

/* Fills fp32 device memory with a slice of a tensor's initial values. */
static void draw(const flat_buffer *f, int64_t index, slice part, uint64_t seed)
{
    const param_table *params = f->plan->params;
    const param_info *param = &params->entries[index];
    device *dev = f->memory.dev;
    const int64_t offset_in_saved =
        (index - params_saved_with(params, index).begin) * param_size(param);
    dev->ops->fill_normal(dev, part.data, part.count,
                          random_key_for(seed, param_saved_name(params, index).text),
                          offset_in_saved + part.begin, param->decl->init.stddev);
    scale_rows(dev, param, part);
}

enum { CHUNK = 1 << 20 };

/* Draws a matrix that is not fp32 a chunk at a time, and converts it on the host. */
static moiety_status draw_and_convert(const flat_buffer *f, int64_t index, slice part,
                                      uint64_t seed, moiety_error *err)
{
    device *dev = f->memory.dev;
    const size_t bytes = (size_t)min_i64(CHUNK, part.count) * sizeof(float);
    device_buffer drawn = {0};
    float *host = malloc(bytes);
    moiety_status status =
        host ? device_buffer_allocate(&drawn, dev, bytes, err) : FAIL_MEMORY(err);
    for (int64_t done = 0; !status && done < part.count; done += CHUNK) {
        const range next = {part.begin + done, min_i64(CHUNK, part.count - done)};
        draw(f, index, (slice){drawn.memory, next.begin, next.count}, seed);
        dev->memory->download(dev, host, drawn.memory, (size_t)next.count * sizeof *host);
        if (!flat_buffer_store_floats(f, index, next, host))
            status = REFUSE(err,
                            "the random values of %s are too large for %s; lower "
                            "initializer_range",
                            param_saved_name(f->plan->params, index).text,
                            dtype_torch_name(f->plan->params->entries[index].type));
    }
    device_buffer_free(&drawn);
    free(host);
    return status;
}

moiety_status flat_buffer_init_random(const flat_buffer *f, range entries, uint64_t seed,
                                      moiety_error *err)
{
    moiety_status status = MOIETY_OK;
    for (int64_t i = entries.begin; !status && i < range_end(entries); i++) {
        const param_info *param = &f->plan->params->entries[i];
        const slice part = flat_buffer_slice(f, i, OWNED);
        if (part.count == 0) continue;
        if (param->decl->init.kind == INIT_ONES) fill_with_ones(f->memory.dev, part);
        if (param->decl->init.kind == INIT_LOG_OF_UNIFORM) draw_logs(f, i, part, seed);
        if (param->decl->init.kind != INIT_NORMAL) continue;
        if (param->type == DTYPE_F32)
            draw(f, i, part, seed);
        else
            status = draw_and_convert(f, i, part, seed, err);
    }
    return status;
}
