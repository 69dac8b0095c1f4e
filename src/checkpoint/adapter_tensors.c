/* The names, shapes and bytes of the tensors in a PEFT file, which are all fp32. adapter_reader.c
 * describes the fused form. */
#include "checkpoint/adapter_tensors.h"

#include "checkpoint/adapter_config.h"
#include "checkpoint/reader.h"

#include <stdlib.h>

static const param_table *table_of(const adapter_tensors *s)
{
    return s->buffer->plan->params;
}

static bool has_outer_wrapper(const param_table *t, const param_decl *matrix)
{
    for (const param_decl *d = matrix + 1; d < t->decls + t->base_decl_count && d->experts; d++) {
        if (d->pair_count) return true;
    }
    return false;
}

static tensor_name name_of(const param_table *t, adapter_tensor stored)
{
    const int64_t index = stored.entries.begin;
    const param_info *p = &t->entries[index];
    const lora_factor factor = p->decl->factor;
    if (!factor)
        return peft_name(stored.is_copy ? task_of(&t->spec)->tied_head_name
                                        : param_name(t, index, NAME_STATE_DICT).text,
                         FACTOR_NONE);
    const param_decl *matrix = &t->decls[p->decl->adapted_decl];
    if (stored.is_copy) {
        const int64_t up = matrix->tensors.begin + (int64_t)p->expert * matrix->parts + 1;
        return peft_name(module_of(param_name(t, up, NAME_UNSTACKED)).text, factor);
    }
    if (!stored.is_fused) return param_saved_name(t, index);
    const tensor_name stacked = param_name(t, matrix->tensors.begin, NAME_STATE_DICT);
    return peft_name(
        (has_outer_wrapper(t, matrix) ? inner_wrapper_of(stacked) : module_of(stacked)).text,
        factor);
}

static shape shape_of(const param_table *t, adapter_tensor stored)
{
    const param_info *p = &t->entries[stored.entries.begin];
    if (!p->decl->factor) return stacked_shape(t, stored.entries.begin);
    const int64_t across = p->decl->factor == FACTOR_B && stored.is_fused ? p->decl->experts : 1;
    return (shape){2, {stored.entries.count / across * p->rows, across * p->cols}};
}

/* Element i of expert e's B, with its parts stacked, is element i * E + e of the fused tensor. */
static stored_tensor describe(const tensor_set *set, int64_t index, tensor_name *name)
{
    const adapter_tensors *s = set->source;
    const adapter_tensor stored = s->tensors[index];
    const param_decl *decl = table_of(s)->entries[stored.entries.begin].decl;
    *name = name_of(table_of(s), stored);
    stored_tensor t = stored_tensor_make(name->text, DTYPE_F32, shape_of(table_of(s), stored));
    t.transposed = param_is_stacked_transposed(table_of(s), stored.entries.begin);
    if (stored.is_fused && decl->factor == FACTOR_B) t.interleaved_parts = decl->experts;
    return t;
}

static moiety_status gather(const tensor_set *set, int64_t index, range bytes, int rank, void *to,
                            moiety_error *err)
{
    (void)err;
    const adapter_tensors *s = set->source;
    flat_buffer_gather_as(s->buffer, s->tensors[index].entries.begin, elements_in(bytes, DTYPE_F32),
                          DTYPE_F32, rank, to);
    return MOIETY_OK;
}

static range sent_bytes(const tensor_set *set, int64_t index, int rank)
{
    const adapter_tensors *s = set->source;
    return bytes_of(flat_buffer_sent_to(s->buffer, s->tensors[index].entries, rank), DTYPE_F32);
}

static bool has_copy(const param_table *t, int64_t index, bool fuses)
{
    const param_decl *decl = t->entries[index].decl;
    return index == t->tied_embedding ||
           (decl->factor == FACTOR_A && !fuses &&
            t->decls[decl->adapted_decl].pairs[decl->adapted_pair].parts > 1);
}

moiety_status adapter_tensors_as_set(adapter_tensors *source, const flat_buffer *buffer,
                                     state_part part, tensor_set *set, moiety_error *err)
{
    const param_table *t = buffer->plan->params;
    *source = (adapter_tensors){buffer, malloc(2 * (size_t)t->count * sizeof *source->tensors)};
    *set = (tensor_set){.stem = part_stem(part, true),
                        .source = source,
                        .describe = describe,
                        .gather = gather,
                        .sent_bytes = sent_bytes};
    if (!source->tensors) return FAIL_MEMORY(err);
    const bool fuses = adapter_fuses_experts(t);
    for (range entries = {0}; range_end(entries) < t->count;) {
        const int64_t i = range_end(entries);
        entries = fuses || i < t->base_count ? params_stacked_with(t, i) : (range){i, 1};
        if (!t->entries[i].in_adapter ||
            !(part_is_model(part) || param_is_trainable(&t->entries[i])))
            continue;
        source->tensors[set->count++] =
            (adapter_tensor){entries, .is_fused = fuses && t->entries[i].expert >= 0};
        if (part_is_model(part) && has_copy(t, i, fuses))
            source->tensors[set->count++] = (adapter_tensor){entries, .is_copy = true};
    }
    return MOIETY_OK;
}

void adapter_tensors_free(adapter_tensors *source)
{
    free(source->tensors);
}
