/* The weights that a model starts from when it is given none. */
#include "parallel/flat_buffer.h"

#include <math.h>

/* Of a matrix's normal values. A classifier's are those of xFormers' draws, some of which are
 * uniform. */
static double start_deviation(const param_table *c, const param_info *entry)
{
    if (!is_classifier(&c->spec) || entry->role == ROLE_POSITIONS) return c->spec.init_deviation;
    const double inputs = (double)entry->cols;
    const double gain = entry->layer < 0 ? 0 : encoder_with(&c->spec, entry->layer)->start_gain;
    if (entry->role == ROLE_QUERY) return sqrt(0.5 / inputs);
    if (gain == 0 || entry->role == ROLE_ROUTER) return sqrt(1 / (3 * inputs));
    return gain * sqrt(2 / (inputs + (double)entry->rows));
}

static void fill_with_ones(device *dev, slice part)
{
    float ones[SUMS_BLOCK];
    for (int i = 0; i < SUMS_BLOCK; i++) ones[i] = 1;
    for (int64_t done = 0; done < part.count; done += SUMS_BLOCK)
        dev->memory->upload(dev, part.data + done, ones,
                            (size_t)min_i64(SUMS_BLOCK, part.count - done) * sizeof *ones);
}

static void clear_row(device *dev, slice part, int64_t row, int64_t cols)
{
    const int64_t from = max_i64(row * cols - part.begin, 0);
    const int64_t to = min_i64((row + 1) * cols - part.begin, part.count);
    if (from < to) dev->memory->clear(dev, part.data + from, (size_t)(to - from) * sizeof(float));
}

/* DeepNorm starts the last third of a joined matrix, which gives the values, at its own gain. */
static void shrink_values(device *dev, const param_table *c, const param_info *entry, slice part)
{
    const double gain = encoder_with(&c->spec, entry->layer)->start_gain;
    const int64_t third = param_size(entry) / 3;
    const range mine = range_overlap((range){part.begin, part.count}, (range){2 * third, third});
    if (gain == 0 || mine.count == 0) return;
    const tensor values = tensor_at(part.data + (mine.begin - part.begin), 1, mine.count);
    dev->ops->scale(dev, values, values, (float)(gain * sqrt(2)), NO_TENSOR);
}

void flat_buffer_init_random(const flat_buffer *s, uint64_t seed)
{
    const param_table *c = s->shard_plan->param_table;
    device *dev = s->block.dev;
    for (int64_t i = 0; i < c->count; i++) {
        const param_info *entry = &c->entries[i];
        const slice part = flat_buffer_slice(s, i, OWNED);
        if (part.count == 0) continue;
        const int64_t before = (i - params_saved_with(c, i).begin) * param_size(entry);
        if (kind_of(entry) == KIND_GAIN) fill_with_ones(dev, part);
        if (kind_of(entry) == KIND_MATRIX)
            dev->ops->fill_normal(dev, part.data, part.count,
                                  random_key_for(seed, param_saved_name(c, i).text),
                                  before + part.begin, start_deviation(c, entry));
        if (entry->role == ROLE_QUERY && is_classifier(&c->spec))
            shrink_values(dev, c, entry, part);
        if (entry->role == ROLE_EMBEDDING && c->spec.pad_id >= 0)
            clear_row(dev, part, c->spec.pad_id, entry->cols);
    }
}
