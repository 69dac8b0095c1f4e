/* Producing a merged model's tensors, a few rows at a time as they are written. The sum is taken in
 * fp32, and is rounded once to the saved dtype. */
#include "tools/merge.h"

#include "model/lora.h"
#include "tools/tensor_cast.h"

#include <stdlib.h>

static dtype merged_type(const merging *m, int64_t entry)
{
    const dtype stored = m->model.base.sources[entry].type;
    if (m->type != DTYPE_OTHER) return m->type;
    return dtype_is_prequantized(stored) ? DTYPE_BF16 : stored == DTYPE_F64 ? DTYPE_F32 : stored;
}

/* Returns how many rows are merged at a time. They start with a block of any quantized dtype. */
static int64_t rows_at_a_time(const param_info *p)
{
    return min_i64(p->rows, max_i64(CURSOR_CHUNK / p->cols / NF4_BLOCK, 1) * NF4_BLOCK);
}

static moiety_status read_floats(float *to, tensor_cursor *c, int64_t entry, range elements,
                                 moiety_error *err)
{
    moiety_status status = MOIETY_OK;
    for (int64_t done = 0; !status && done < elements.count; done += CURSOR_CHUNK) {
        const range next = {elements.begin + done, min_i64(CURSOR_CHUNK, elements.count - done)};
        status = cursor_read(c, entry, next, err);
        if (!status) memcpy(to + done, c->chunk, (size_t)next.count * sizeof *to);
    }
    return status;
}

static moiety_status round_to_quantized(const merging *m, moiety_error *err)
{
    const dtype type = m->model.params.entries[m->entry].type;
    if (dtype_from_floats(m->quantized, type, m->values, m->elements.count) < m->elements.count)
        return REFUSE(err, "%s holds a NaN or a value too large for %s; do not quantize this model",
                      param_saved_name(&m->model.params, m->entry).text, dtype_torch_name(type));
    dtype_widen(m->values, type, m->quantized, m->elements.count);
    return MOIETY_OK;
}

static moiety_status add_update(merging *m, const lora_pair *pair, range rows, moiety_error *err)
{
    const param_info *p = &m->model.params.entries[m->entry];
    const int64_t expert = max_i64(p->expert, 0), rank = pair->rank;
    const int64_t b_entry = pair->b + expert * pair->parts + (p->part - pair->first_part);
    moiety_status status =
        read_floats(m->a_values, &m->a, pair->a + expert, (range){0, rank * p->cols}, err);
    if (!status)
        status = read_floats(m->b_values, &m->b, b_entry,
                             (range){rows.begin * rank, rows.count * rank}, err);
    if (status) return status;
    const tensor b = tensor_at(m->b_values, rows.count, rank);
    matrices a = single_matrix(&(weight){tensor_at(m->a_values, rank, p->cols)}, 1);
    a.accumulates = true;
    m->cpu->ops->scale(m->cpu, b, b, (float)(pair->alpha / (double)rank), NO_TENSOR);
    m->cpu->ops->linear_backward(m->cpu, tensor_at(m->values, rows.count, p->cols), all_rows(b), a);
    return device_status(m->cpu, err);
}

/* Fills `m->values` with the rows around an element of an entry. */
static moiety_status merge_rows(merging *m, int64_t entry, int64_t element, moiety_error *err)
{
    const param_info *p = &m->model.params.entries[entry];
    const int64_t most = rows_at_a_time(p), first = element / p->cols / most * most;
    const range rows = {first, min_i64(most, p->rows - first)};
    m->entry = entry;
    m->elements = (range){rows.begin * p->cols, rows.count * p->cols};
    moiety_status status =
        read_floats(m->values, p->in_adapter ? &m->a : &m->base, entry, m->elements, err);
    if (!status && dtype_is_quantized(p->type)) status = round_to_quantized(m, err);
    const lora_pair *pair = lora_pair_of(p->decl, p->part);
    return status || !pair ? status : add_update(m, pair, rows, err);
}

static stored_tensor describe(const tensor_set *set, int64_t index, tensor_name *name)
{
    const merging *m = set->source;
    const int64_t entry = m->entries[index];
    *name = param_saved_name(&m->model.params, entry);
    return saved_tensor(&m->model.params, entry, name->text, merged_type(m, entry));
}

static moiety_status gather(const tensor_set *set, int64_t index, range bytes, int rank, void *to,
                            moiety_error *err)
{
    (void)rank;
    merging *m = set->source;
    const param_table *params = &m->model.params;
    const int64_t first = m->entries[index], entry_size = param_size(&params->entries[first]);
    const dtype type = merged_type(m, first);
    const range wanted = elements_in(bytes, type);
    moiety_status status = MOIETY_OK;
    for (int64_t done = 0; !status && done < wanted.count;) {
        const int64_t entry = first + (wanted.begin + done) / entry_size,
                      at = (wanted.begin + done) % entry_size;
        if (entry != m->entry || at < m->elements.begin || at >= range_end(m->elements))
            status = merge_rows(m, entry, at, err);
        const int64_t count = min_i64(wanted.count - done, range_end(m->elements) - at);
        if (!status)
            status = cast_floats((char *)to + dtype_bytes(type, done), type,
                                 m->values + (at - m->elements.begin), count,
                                 param_saved_name(params, first).text, err);
        done += count;
    }
    progress_add(m->progress, bytes.count);
    return status;
}

static moiety_status allocate(merging *m, moiety_error *err)
{
    const param_table *t = &m->model.params;
    int64_t values = 1, a_values = 1, b_values = 1;
    for (const param_info *p = t->entries; p < t->entries + t->base_count; p++) {
        const lora_pair *pair = lora_pair_of(p->decl, p->part);
        values = max_i64(values, rows_at_a_time(p) * p->cols);
        a_values = max_i64(a_values, pair ? pair->rank * p->cols : 0);
        b_values = max_i64(b_values, pair ? rows_at_a_time(p) * pair->rank : 0);
    }
    m->values = malloc((size_t)values * sizeof(float));
    m->a_values = malloc((size_t)a_values * sizeof(float));
    m->b_values = malloc((size_t)b_values * sizeof(float));
    m->quantized = malloc(dtype_bytes(DTYPE_Q8_0, values + NF4_BLOCK)); /* also enough for nf4 */
    m->entries = malloc((size_t)t->count * sizeof *m->entries);
    if (!m->values || !m->a_values || !m->b_values || !m->quantized || !m->entries)
        return FAIL_MEMORY(err);
    moiety_status status = cursor_init(&m->base, &m->model.base, err);
    if (!status) status = cursor_init(&m->a, &m->model.adapter, err);
    if (!status) status = cursor_init(&m->b, &m->model.adapter, err);
    return status ? status : cpu_open(&m->cpu, 0, NULL, err);
}

/* The fp32 tensors come first, so that every tensor is aligned. */
static void list_tensors(merging *m, tensor_set *set)
{
    const param_table *t = &m->model.params;
    *set = (tensor_set){.stem = part_stem(PART_WEIGHTS, false),
                        .source = m,
                        .describe = describe,
                        .gather = gather};
    for (int is_16_bit = 0; is_16_bit < 2; is_16_bit++) {
        for (int64_t i = 0; i < t->base_count; i = range_end(params_saved_with(t, i))) {
            if ((merged_type(m, i) != DTYPE_F32) != is_16_bit) continue;
            m->entries[set->count++] = i;
            m->progress->total += (int64_t)dtype_bytes(merged_type(m, i), saved_size(t, i));
        }
    }
}

moiety_status merging_open(merging *m, const char *folder, const moiety_conversion *options,
                           dtype type, progress_counter *progress, tensor_set *set,
                           moiety_error *err)
{
    *m = (merging){.type = type, .progress = progress, .entry = -1};
    param_table *params = &m->model.params;
    dtype quantized_type = DTYPE_F32;
    moiety_status status =
        options->quantize ? quantization_named(&quantized_type, options->quantize, err) : MOIETY_OK;
    if (!status) status = adapted_model_open(&m->model, folder, options->base, err);
    if (!status) status = param_table_quantize(params, quantized_type, err);
    if (!status) status = adapter_read_tokenizer(&m->model.folder, &m->tokenizer, err);
    if (!status) status = allocate(m, err);
    if (!status && params->tied_embedding >= 0)
        status = cursor_check_head(&m->base, (range){0, saved_size(params, params->tied_embedding)},
                                   err);
    if (!status) list_tensors(m, set);
    return status;
}

void merging_free(merging *m)
{
    cursor_free(&m->base);
    cursor_free(&m->a);
    cursor_free(&m->b);
    device_close(m->cpu);
    adapted_model_close(&m->model);
    tokenizer_free(&m->tokenizer);
    free(m->entries);
    free(m->values);
    free(m->a_values);
    free(m->b_values);
    free(m->quantized);
}
