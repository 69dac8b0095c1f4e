/* Finding a model's LoRA factors among the tensors of a PEFT file.
 *
 * The tensors say which matrices have adapters, and the config gives only their scales. PEFT fuses
 * the experts' factors: A is [E * r, inputs] with row e * r + j, and B is [outputs, r * E] with
 * column j * E + e. */
#include "checkpoint/adapter_reader.h"

#include "checkpoint/adapter_config.h"
#include "checkpoint/listing.h"
#include "checkpoint/new_tokens.h"
#include "model/lora.h"

#include <stdio.h>
#include <stdlib.h>

/* The stored factors of one matrix, or of all of a layer's experts if they are fused. */
typedef struct {
    const listed_tensor *a, *b;
    bool is_fused;
    tensor_name name; /* of the matrix, in the form in which the file names it */
} stored_pair;

static int64_t total_outputs(const param_decl *matrix)
{
    int64_t outputs = 0;
    for (int part = 0; part < matrix->parts; part++) outputs += matrix->outputs[part];
    return outputs;
}

static stored_pair pair_in_module(const listing *l, const char *module, tensor_name name,
                                  bool is_fused)
{
    return (stored_pair){listing_find(l, peft_name(module, FACTOR_A).text),
                         listing_find(l, peft_name(module, FACTOR_B).text), is_fused, name};
}

/* Whether the experts have a later matrix, as the gate and up projections do. */
static bool precedes_down(const param_table *t, const param_decl *matrix)
{
    for (const param_decl *d = matrix + 1; d < t->decls + t->base_decl_count && d->experts; d++) {
        if (d->projection == PROJECTION_EXPERTS) return true;
    }
    return false;
}

/* PEFT wraps the experts' module once for each adapted parameter. If there are two, the gate and up
 * projections have the inner wrapper. Only the shapes tell what an outer wrapper adapts. */
static stored_pair find_fused(const listing *l, const param_table *t, const param_decl *matrix)
{
    const tensor_name name = param_name(t, matrix->tensors.begin, NAME_STATE_DICT);
    const stored_pair inner = pair_in_module(l, inner_wrapper_of(name).text, name, true),
                      outer = pair_in_module(l, module_of(name).text, name, true);
    if ((inner.a || inner.b) && precedes_down(t, matrix)) return inner;
    const bool fits = outer.a && outer.b && outer.a->stored.shape.length[1] == matrix->inputs &&
                      outer.b->stored.shape.length[0] == total_outputs(matrix);
    return fits ? outer : (stored_pair){0};
}

static stored_pair find_pair(const listing *l, const param_table *t, const param_decl *matrix,
                             int part, int64_t expert)
{
    const int64_t entry = matrix->tensors.begin + expert * matrix->parts + part;
    stored_pair found = matrix->experts ? find_fused(l, t, matrix) : (stored_pair){0};
    for (name_form form = matrix->experts ? NAME_UNSTACKED : NAME_STATE_DICT;
         !found.a && !found.b && form <= NAME_UNSTACKED; form++) {
        const tensor_name name = param_name(t, entry, form);
        found = pair_in_module(l, module_of(name).text, name, false);
    }
    return found;
}

/* Finds a tensor of the base that the adapter replaces. A tied embedding may be under either name.
 */
static const listed_tensor *find_replacement(const listing *l, const param_table *t, int64_t index)
{
    const tensor_name name = param_name(t, index, NAME_STATE_DICT);
    const listed_tensor *found = listing_find(l, peft_name(name.text, FACTOR_NONE).text);
    if (!found && t->entries[index].expert < 0)
        found = listing_find(l, peft_name(param_saved_name(t, index).text, FACTOR_NONE).text);
    if (!found && index == t->tied_embedding)
        found = listing_find(l, peft_name(task_of(&t->spec)->tied_head_name, FACTOR_NONE).text);
    return found;
}

/* PEFT may have been given a wrapper's class or its language model's, whatever the base's folder
 * holds. */
static bool has_wrapped_modules(const listing *l, const param_table *t)
{
    for (int64_t i = 0; wrapper_around(t->spec.family->model_type) && i < l->count; i++) {
        if (name_has_prefix(l->tensors[i].stored.name, PEFT_PREFIX WRAPPED_PREFIX)) return true;
    }
    return false;
}

/* ---- Choosing the table's adapters ---- */

static moiety_status compare_bytes(bool *equal, listing *l, const listed_tensor *first,
                                   const listed_tensor *second, moiety_error *err)
{
    enum { CHUNK = 1 << 15 };
    *equal = first && second && first->stored.type == second->stored.type &&
             shape_equal(first->stored.shape, second->stored.shape);
    moiety_status status = MOIETY_OK;
    for (int64_t done = 0; !status && *equal && done < first->stored.bytes; done += CHUNK) {
        char bytes[2][CHUNK];
        const range next = {done, min_i64(CHUNK, first->stored.bytes - done)};
        status = listing_read(l, first, next, bytes[0], err);
        if (!status) status = listing_read(l, second, next, bytes[1], err);
        *equal = !status && memcmp(bytes[0], bytes[1], (size_t)next.count) == 0;
    }
    return status;
}

/* Per-expert keys store a shared A twice. An adapter from transformers 4 has two different ones. */
static moiety_status find_shared_a(bool *shares, listing *l, const param_table *t,
                                   const param_decl *matrix, moiety_error *err)
{
    moiety_status status = MOIETY_OK;
    *shares = matrix->experts && matrix->parts == 2;
    for (int64_t e = 0; !status && *shares && e < matrix->experts; e++) {
        const stored_pair gate = find_pair(l, t, matrix, 0, e);
        if (gate.is_fused) break;
        status = compare_bytes(shares, l, gate.a, find_pair(l, t, matrix, 1, e).a, err);
    }
    return status;
}

/* PEFT takes the experts from target_parameters, or from their names as modules. */
static moiety_status check_expert_target(const peft_folder *a, const param_table *t,
                                         const param_decl *matrix, int part, moiety_error *err)
{
    const int64_t entry = matrix->tensors.begin + part;
    const tensor_name stacked = param_name(t, entry, NAME_STATE_DICT);
    const json_object *parameters = json_object_object_get(a->config, "target_parameters");
    for (size_t i = 0; i < json_item_count(parameters); i++) {
        const char *name = json_as_string(json_item(parameters, i));
        if (name && name_ends_with_glob(stacked.text, name)) return MOIETY_OK;
    }
    const int32_t layer = matrix->module.layer;
    const moiety_status status =
        adapter_config_check_target(a, experts_target_name(t, matrix, part).text, layer, NULL);
    if (status != MOIETY_BAD_INPUT) return status ? FAIL_MEMORY(err) : MOIETY_OK;
    return adapter_config_check_target(a, module_of(param_name(t, entry, NAME_UNSTACKED)).text,
                                       layer, err);
}

static moiety_status add_pairs(const peft_folder *a, listing *l, param_table *t, param_decl *matrix,
                               moiety_error *err)
{
    bool shares;
    moiety_status status = find_shared_a(&shares, l, t, matrix, err);
    const int parts = shares ? matrix->parts : 1;
    for (int part = 0; !status && part < matrix->parts; part += parts) {
        const stored_pair found = find_pair(l, t, matrix, part, 0);
        if (!found.a && !found.b) continue;
        const bool is_parameter = found.is_fused || matrix->projection == PROJECTION_ROUTER;
        lora_pair pair;
        status = adapter_config_look_up(&pair, a, is_parameter ? found.name.text : NULL,
                                        found.is_fused ? NULL : module_of(found.name).text, err);
        if (!status && !is_parameter && !matrix->experts)
            status = adapter_config_check_target(a, module_of(found.name).text,
                                                 matrix->module.layer, err);
        if (!status && matrix->experts) status = check_expert_target(a, t, matrix, part, err);
        if (!status) lora_add_pair(matrix, part, parts, pair.rank, pair.alpha);
    }
    return status;
}

static bool is_in_saved_module(const peft_folder *a, tensor_name name)
{
    while (*(name = module_of(name)).text) {
        if (adapter_saves_module(a, name.text)) return true;
    }
    return false;
}

moiety_status adapter_add_to_table(const peft_folder *a, param_table *t, moiety_error *err)
{
    listing l;
    moiety_status status = listing_open(&l, a->folder.text, ADAPTER_STEM, err);
    lora_begin(t);
    t->unties_head = a->unties_head;
    const bool saves_wrapped_modules = t->has_wrapped_modules;
    t->has_wrapped_modules = has_wrapped_modules(&l, t);
    for (int64_t i = 0; !status && i < t->count; i++) {
        if (!find_replacement(&l, t, i)) continue;
        const bool trains = is_in_saved_module(a, param_name(t, i, NAME_STATE_DICT)) ||
                            adapter_saves_module(a, module_of(param_saved_name(t, i)).text) ||
                            (i == t->tied_embedding && adapter_saves_module(a, "lm_head"));
        lora_keep_in_adapter(&t->entries[i], trains);
    }
    for (param_decl *d = t->decls; !status && d < t->decls + t->decl_count; d++) {
        if (d->projection) status = add_pairs(a, &l, t, d, err);
    }
    t->has_wrapped_modules = saves_wrapped_modules;
    if (!status) status = lora_finish(t, err);
    if (!status && !has_adapters(t))
        status = REFUSE(err,
                        "%s has no LoRA factors for a projection of a %s model; check that %s is "
                        "the model that it was trained over",
                        l.files.items[0], t->spec.family->model_type, a->base_folder.text);
    listing_free(&l);
    return status;
}

/* ---- Finding each entry's values ---- */

typedef struct {
    tensor_reader *reader;
    listing tensors;
    bool *used; /* for each of `tensors` */
} source_search;

static void mark_used(source_search *s, const listed_tensor *found)
{
    if (found) s->used[found - s->tensors.tensors] = true;
}

/* The entry's elements are number `first`, `first + step` and so on of the stored tensor. */
static moiety_status set_source(source_search *s, int64_t index, const listed_tensor *found,
                                shape expected, int64_t first, int64_t step, moiety_error *err)
{
    const char *path = s->tensors.files.items[found ? found->file : 0];
    if (!found)
        return REFUSE(err, "%s lacks the tensor %s; copy or download the adapter again", path,
                      param_saved_name(s->reader->params, index).text);
    const stored_tensor *stored = &found->stored;
    if (stored->type == DTYPE_OTHER)
        return REFUSE(err, "%s: %s has the dtype %s; use an adapter in F32, BF16 or F16", path,
                      stored->name, stored->type_name);
    if (!shape_equal(stored->shape, expected) && has_token_rows(s->reader->params, index))
        return REFUSE(
            err,
            "%s: %s has shape %s, but in the base model %s; if the vocabulary was resized "
            "for the adapter, save the resized model and name that as the base",
            path, stored->name, shape_text(stored->shape).text, shape_text(expected).text);
    if (!shape_equal(stored->shape, expected))
        return REFUSE(err,
                      "%s: %s has shape %s, but the base model and the rank in " ADAPTER_CONFIG
                      " give it %s; use the base and the config that belong to this adapter",
                      path, stored->name, shape_text(stored->shape).text,
                      shape_text(expected).text);
    mark_used(s, found);
    s->reader->sources[index] =
        (tensor_source){.found = true,
                        .file = found->file,
                        .type = stored->type,
                        .offset = stored->offset + (int64_t)dtype_bytes(stored->type, first),
                        .step = step,
                        .interleaved = {stored->offset, stored->bytes}};
    return MOIETY_OK;
}

static moiety_status locate_factor(source_search *s, int64_t index, moiety_error *err)
{
    const param_table *t = s->reader->params;
    const param_info *p = &t->entries[index];
    const param_decl *matrix = &t->decls[p->decl->adapted_decl];
    const lora_pair *pair = &matrix->pairs[p->decl->adapted_pair];
    const int64_t expert = max_i64(p->expert, 0), experts = matrix->experts;
    const stored_pair found = find_pair(&s->tensors, t, matrix, pair->first_part + p->part, expert);
    const bool is_a = p->decl->factor == FACTOR_A;
    if (!is_a) mark_used(s, found.a); /* the second copy of a shared A */
    if (!found.is_fused)
        return set_source(s, index, is_a ? found.a : found.b, saved_shape(t, index), 0, 1, err);
    if (is_a)
        return set_source(s, index, found.a, (shape){2, {experts * p->rows, p->cols}},
                          expert * param_size(p), 1, err);
    return set_source(s, index, found.b, (shape){2, {pair->parts * p->rows, p->cols * experts}},
                      p->part * param_size(p) * experts + expert, experts, err);
}

static moiety_status locate_replacement(source_search *s, int64_t index, moiety_error *err)
{
    const param_table *t = s->reader->params;
    if (index == t->tied_embedding)
        mark_used(s, listing_find(&s->tensors,
                                  peft_name(task_of(&t->spec)->tied_head_name, FACTOR_NONE).text));
    const moiety_status status = set_source(s, index, find_replacement(&s->tensors, t, index),
                                            stacked_shape(t, index), 0, 1, err);
    tensor_source *source = &s->reader->sources[index];
    if (!status) *source = source_in_stack(t, index, *source);
    return status;
}

static moiety_status is_all_zeros(bool *is_zero, listing *l, const listed_tensor *t,
                                  moiety_error *err)
{
    enum { CHUNK = 1 << 15 };
    moiety_status status = MOIETY_OK;
    *is_zero = true;
    for (int64_t done = 0; !status && *is_zero && done < t->stored.bytes; done += CHUNK) {
        char bytes[CHUNK];
        const range next = {done, min_i64(CHUNK, t->stored.bytes - done)};
        status = listing_read(l, t, next, bytes, err);
        for (int64_t i = 0; !status && i < next.count; i++) *is_zero &= bytes[i] == 0;
    }
    return status;
}

/* PEFT's "all-linear" also adapts a vision tower. Training on text leaves its B at zero, and such
 * an adapter is left out. */
static moiety_status skip_untrained_towers(source_search *s, moiety_error *err)
{
    const wrapper *w = wrapper_around(s->reader->params->spec.family->model_type);
    moiety_status status = MOIETY_OK;
    for (int64_t i = 0; w && !status && i < s->tensors.count; i++) {
        const listed_tensor *t = &s->tensors.tensors[i];
        const char *name = t->stored.name;
        if (!name_has_prefix(name, PEFT_PREFIX) ||
            !name_has_prefix(name + strlen(PEFT_PREFIX), w->carried_prefixes))
            continue;
        s->used[i] = text_ends_with(name, ".lora_A.weight");
        if (text_ends_with(name, ".lora_B.weight"))
            status = is_all_zeros(&s->used[i], &s->tensors, t, err);
        if (!status && !s->used[i])
            status = REFUSE(err,
                            "%s holds %s, but moiety adapts only the language model; merge the "
                            "adapter with PEFT's merge_and_unload, and use that model",
                            s->tensors.files.items[t->file], name);
    }
    return status;
}

static moiety_status refuse_unused(const source_search *s, moiety_error *err)
{
    for (int64_t i = 0; i < s->tensors.count; i++) {
        const listed_tensor *t = &s->tensors.tensors[i];
        if (s->used[i]) continue;
        const bool is_outside = !strstr(t->stored.name, ".layers.");
        return REFUSE(err,
                      "%s holds %s of shape %s, %s; %smerge the adapter with PEFT's "
                      "merge_and_unload, and use that model",
                      s->tensors.files.items[t->file], t->stored.name,
                      shape_text(t->stored.shape).text,
                      is_outside ? "but moiety computes no adapter on an embedding or the LM head"
                                 : "which fits no projection in the base model's layers",
                      is_outside ? "" : "if the base is the right one, ");
    }
    return MOIETY_OK;
}

moiety_status reader_open_adapter(tensor_reader *r, const shared_headers *headers,
                                  const char *folder, state_part part, const param_table *params,
                                  moiety_error *err)
{
    *r = (tensor_reader){.params = params,
                         .contents = CONTENTS_ADAPTER,
                         .trainable_only = !part_is_model(part),
                         .sources = calloc((size_t)params->count, sizeof *r->sources)};
    source_search s = {.reader = r};
    moiety_status status =
        listing_open_shared(&s.tensors, headers, folder, part_stem(part, true), err);
    s.used = calloc((size_t)s.tensors.count + 1, sizeof *s.used);
    if (!status && (!r->sources || !s.used)) status = FAIL_MEMORY(err);
    param_table as_stored = *params;
    as_stored.has_wrapped_modules = has_wrapped_modules(&s.tensors, params);
    r->params = &as_stored;
    for (int64_t i = 0; !status && i < params->count; i++) {
        if (!reader_has(r, i)) continue;
        status =
            i < params->base_count ? locate_replacement(&s, i, err) : locate_factor(&s, i, err);
    }
    if (!status) status = skip_untrained_towers(&s, err);
    if (!status) status = refuse_unused(&s, err);
    r->params = params;
    r->files = s.tensors.files;
    s.tensors.files = (text_list){0};
    listing_free(&s.tensors);
    free(s.used);
    return status;
}
