/* Building the parameter table, and freezing its tensors. */
#include "model/param_table.h"

#include "model/param_names.h"

#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_GLOBS = 4096 };

void param_table_fill_entries(param_table *t, const param_decl *decl)
{
    for (int64_t i = 0; i < decl->tensors.count; i++) {
        const int32_t part = (int32_t)(i % decl->parts);
        t->entries[decl->tensors.begin + i] =
            (param_info){.decl = decl,
                         .part = part,
                         .expert = decl->experts ? (int32_t)(i / decl->parts) : -1,
                         .rows = decl->inputs ? decl->outputs[part] : 1,
                         .cols = decl->inputs ? decl->inputs : decl->outputs[part]};
    }
}

moiety_status param_table_init(param_table *t, const model_spec *spec, moiety_error *err)
{
    param_registry counted = {0};
    model_declare(&counted, spec, &(model_modules){0});
    *t = (param_table){.spec = *spec,
                       .decls = calloc((size_t)counted.decl_count, sizeof *t->decls),
                       .decl_count = counted.decl_count,
                       .entries = calloc((size_t)counted.tensor_count, sizeof *t->entries),
                       .count = counted.tensor_count,
                       .tied_embedding = -1,
                       .base_decl_count = counted.decl_count,
                       .base_count = counted.tensor_count,
                       .has_wrapped_modules = spec->wrapper && spec->wrapper->is_causal_lm};
    if (!t->decls || !t->entries) return FAIL_MEMORY(err);
    model_declare(&(param_registry){.decls = t->decls}, spec, &(model_modules){0});
    for (int64_t i = 0; i < t->decl_count; i++) param_table_fill_entries(t, &t->decls[i]);
    if (spec->tied)
        t->tied_embedding =
            param_find(t, (module_id){MODULE_EMBEDDING}, task_of(spec)->tied_embedding_name);
    return MOIETY_OK;
}

void param_table_free(param_table *t)
{
    free(t->decls);
    free(t->entries);
    *t = (param_table){0};
}

static moiety_status refuse_glob(const param_table *t, const char *glob, moiety_error *err)
{
    error_set(err, "'%.200s' matches no tensor; ", glob);
    const task *names = task_of(&t->spec);
    if (t->spec.tied && fnmatch(glob, names->tied_head_name, 0) == 0) {
        error_append(err, "the head is tied to the embedding, so name %s",
                     param_saved_name(t, t->tied_embedding).text);
        return MOIETY_BAD_INPUT;
    }
    /* The examples are the model's first tensor, and its blocks' first matrix and last tensor. */
    int64_t first = -1, last = 0;
    for (int64_t i = 0; i < t->count; i++) {
        if (t->entries[i].decl->module.kind != MODULE_BLOCK) continue;
        if (first < 0 && t->entries[i].decl->inputs) first = i;
        last = i;
    }
    error_append(err, "a glob must match the whole of a name, such as %s, %s or %s",
                 param_saved_name(t, 0).text, param_saved_name(t, first).text,
                 param_saved_name(t, last).text);
    return MOIETY_BAD_INPUT;
}

moiety_status param_table_freeze(param_table *t, const text_list *globs, moiety_error *err)
{
    if (globs->count > MAX_GLOBS)
        return REFUSE(err, "there are %zu globs, and the limit is %d; match many tensors with *",
                      globs->count, MAX_GLOBS);
    bool matched[MAX_GLOBS] = {0};
    for (int64_t i = 0; globs->count && i < t->count; i++) {
        const tensor_name name = param_saved_name(t, i);
        for (size_t g = 0; g < globs->count; g++) {
            if (!(matched[g] && t->entries[i].frozen) &&
                fnmatch(globs->items[g], name.text, 0) == 0)
                matched[g] = t->entries[i].frozen = true;
        }
    }
    for (size_t g = 0; g < globs->count; g++) {
        if (!matched[g]) return refuse_glob(t, globs->items[g], err);
    }
    for (int64_t i = 0; i < t->count; i++) {
        if (param_is_trainable(&t->entries[i])) return MOIETY_OK;
    }
    return REFUSE(err,
                  "every weight is frozen, so there is nothing to train; freeze fewer tensors");
}

const char *quantization_name(dtype type)
{
    return dtype_is_quantized(type) && !dtype_is_prequantized(type) ? dtype_torch_name(type)
                                                                    : "none";
}

moiety_status quantization_named(dtype *type, const char *name, moiety_error *err)
{
    for (*type = 0; *type < DTYPE_OTHER; ++*type) {
        if (strcmp(name, quantization_name(*type)) == 0) return MOIETY_OK;
    }
    *type = DTYPE_F32;
    return REFUSE(err, "the quantization is '%.100s'; use none, q8_0 or nf4", name);
}

moiety_status param_table_quantize(param_table *t, dtype type, moiety_error *err)
{
    for (param_info *p = t->entries; type != DTYPE_F32 && p < t->entries + t->count; p++) {
        if (p->decl->projection != PROJECTION_EXPERTS || !p->frozen || p->in_adapter) continue;
        p->saved_type = DTYPE_F32;
        p->type = t->quantized_type = type;
    }
    if (t->quantized_type == type) return MOIETY_OK;
    return REFUSE(err, "%s is for frozen routed experts, and %s", quantization_name(type),
                  t->spec.moe.experts && routed_layers(&t->spec)
                      ? "none is frozen; set lora.rank, or freeze them with model.freeze"
                      : "this model has no experts; use none");
}

void param_set_stored_type(param_info *p, dtype stored)
{
    if (dtype_is_quantized(p->type) && !dtype_is_prequantized(p->type)) return;
    const bool is_fixed = p->frozen && !p->in_adapter;
    if (is_fixed && dtype_is_prequantized(stored) && p->decl->projection) {
        p->type = stored;
        p->saved_type = stored == DTYPE_MXFP4 ? DTYPE_BF16 : DTYPE_F32; /* Both are exact. */
        return;
    }
    const bool keeps_type = is_fixed && (stored == DTYPE_BF16 || stored == DTYPE_F16);
    p->saved_type = keeps_type ? stored : DTYPE_F32;
    p->type = p->decl->reads_any_dtype ? p->saved_type : DTYPE_F32;
}

dtype param_table_narrowest_type(const param_table *t)
{
    dtype narrowest = DTYPE_F32;
    for (const param_info *p = t->entries; p < t->entries + t->count; p++)
        narrowest = narrower_type(narrowest, p->type);
    return narrowest;
}
