/* Appending the LoRA factors to a parameter table. */
#include "model/lora.h"

#include <math.h>
#include <stdlib.h>

void lora_begin(param_table *t)
{
    for (int64_t i = 0; i < t->count; i++) t->entries[i].frozen = true;
}

void lora_add_pair(param_decl *matrix, int first_part, int parts, int64_t rank, double alpha)
{
    matrix->pairs[matrix->pair_count++] =
        (lora_pair){.first_part = first_part, .parts = parts, .rank = rank, .alpha = alpha};
}

/* A has the variance of PEFT's Kaiming-uniform values. B is zero, so training starts at the base.
 */
static param_decl factor_decl(const param_table *t, int64_t matrix_index, int pair_index,
                              lora_factor factor)
{
    const param_decl *matrix = &t->decls[matrix_index];
    const lora_pair *pair = &matrix->pairs[pair_index];
    param_decl decl = {.outputs = {pair->rank},
                       .inputs = matrix->inputs,
                       .init = {INIT_NORMAL, sqrt(1 / (3 * (double)matrix->inputs))},
                       .group = GROUP_DECAY,
                       .parts = 1,
                       .module = matrix->module,
                       .experts = matrix->experts,
                       .factor = factor,
                       .adapted_decl = matrix_index,
                       .adapted_pair = pair_index};
    if (factor == FACTOR_B) {
        decl.inputs = pair->rank;
        decl.init = (initializer){INIT_ZEROS};
        decl.parts = pair->parts;
        for (int part = 0; part < pair->parts; part++)
            decl.outputs[part] = matrix->outputs[pair->first_part + part];
    }
    decl.tensors = (range){t->count, decl.parts * max_i64(decl.experts, 1)};
    return decl;
}

/* Returns the factor's first entry. */
static int64_t append_factor(param_table *t, int64_t matrix, int pair, lora_factor factor)
{
    param_decl *decl = &t->decls[t->decl_count++];
    *decl = factor_decl(t, matrix, pair, factor);
    t->count = range_end(decl->tensors);
    param_table_fill_entries(t, decl);
    for (int64_t i = decl->tensors.begin; i < t->count; i++) t->entries[i].in_adapter = true;
    return decl->tensors.begin;
}

static moiety_status make_room(param_table *t, moiety_error *err)
{
    int64_t decl_count = t->decl_count, count = t->count;
    for (const param_decl *d = t->decls; d < t->decls + t->decl_count; d++) {
        decl_count += 2 * (int64_t)d->pair_count;
        for (int i = 0; i < d->pair_count; i++)
            count += (1 + d->pairs[i].parts) * max_i64(d->experts, 1);
    }
    param_info *entries = realloc(t->entries, (size_t)count * sizeof *entries);
    if (!entries) return FAIL_MEMORY(err);
    t->entries = entries;
    param_decl *decls = realloc(t->decls, (size_t)decl_count * sizeof *decls);
    if (!decls) return FAIL_MEMORY(err);
    t->decls = decls;
    for (const param_decl *d = decls; d < decls + t->decl_count; d++) {
        for (int64_t i = d->tensors.begin; i < range_end(d->tensors); i++) entries[i].decl = d;
    }
    return MOIETY_OK;
}

moiety_status lora_finish(param_table *t, moiety_error *err)
{
    const moiety_status status = make_room(t, err);
    for (int64_t d = 0; !status && d < t->base_decl_count; d++) {
        for (int i = 0; i < t->decls[d].pair_count; i++) {
            t->decls[d].pairs[i].a = append_factor(t, d, i, FACTOR_A);
            t->decls[d].pairs[i].b = append_factor(t, d, i, FACTOR_B);
        }
    }
    return status;
}

moiety_status lora_copy(param_table *t, const param_table *from, moiety_error *err)
{
    if (!has_adapters(from)) return MOIETY_OK;
    if (t->decl_count != from->base_decl_count || t->count != from->base_count)
        return REFUSE(err, "the config describes different tensors than the model has; do not "
                           "change the model's dimensions");
    for (int64_t d = 0; d < t->decl_count; d++) {
        memcpy(t->decls[d].pairs, from->decls[d].pairs, sizeof t->decls[d].pairs);
        t->decls[d].pair_count = from->decls[d].pair_count;
    }
    for (int64_t i = 0; i < t->count; i++) {
        t->entries[i].frozen = from->entries[i].frozen;
        t->entries[i].in_adapter = from->entries[i].in_adapter;
    }
    return lora_finish(t, err);
}

const lora_pair *lora_pair_of(const param_decl *matrix, int part)
{
    for (const lora_pair *p = matrix->pairs; p < matrix->pairs + matrix->pair_count; p++) {
        if (part >= p->first_part && part < p->first_part + p->parts) return p;
    }
    return NULL;
}

const lora_pair *lora_first_pair(const param_table *t, bool of_experts)
{
    for (const param_decl *d = t->decls; d < t->decls + t->base_decl_count; d++) {
        if (d->pair_count && (d->experts > 0) == of_experts) return d->pairs;
    }
    return NULL;
}
