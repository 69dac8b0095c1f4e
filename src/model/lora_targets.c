/* Choosing the adapters that lora.targets names, and the tensors that lora.also_train names. */
#include "model/lora.h"

#include <fnmatch.h>
#include <stdlib.h>

static const char *const kind_names[] = {[PROJECTION_ATTENTION] = "attention",
                                         [PROJECTION_MLP] = "mlp",
                                         [PROJECTION_EXPERTS] = "experts"};

static bool can_be_target(const param_decl *decl)
{
    return decl->projection >= PROJECTION_ATTENTION && decl->projection <= PROJECTION_EXPERTS;
}

bool name_ends_with_glob(const char *name, const char *suffix)
{
    for (const char *at = name; at; at = strchr(at + 1, '.')) {
        if (fnmatch(suffix, at + (at != name), 0) == 0) return true;
    }
    return false;
}

/* As in PEFT, a glob may leave out the start of a name, and may name the tensor's module. */
static bool glob_matches(const param_table *t, int64_t index, const char *glob)
{
    for (name_form form = NAME_SAVED; form <= NAME_UNSTACKED; form++) {
        const tensor_name name = param_name(t, index, form);
        if (name_ends_with_glob(name.text, glob) || name_ends_with_glob(module_of(name).text, glob))
            return true;
    }
    if (name_ends_with_glob(module_of(param_declared_name(&t->entries[index])).text, glob))
        return true;
    const char *head = task_of(&t->spec)->tied_head_name;
    return index == t->tied_embedding &&
           (name_ends_with_glob(head, glob) || name_ends_with_glob("lm_head", glob));
}

static projection_kind kind_named(const char *target)
{
    for (projection_kind kind = PROJECTION_ATTENTION; kind <= PROJECTION_EXPERTS; kind++) {
        if (strcmp(target, kind_names[kind]) == 0) return kind;
    }
    return PROJECTION_NONE;
}

static moiety_status refuse_target(const param_table *t, const char *target, moiety_error *err)
{
    error_set(err, "'%.200s' matches no matrix that can have an adapter; use", target);
    int64_t examples[COUNT_OF(kind_names)] = {0};
    for (const param_decl *d = t->decls; d < t->decls + t->decl_count; d++) {
        if (!can_be_target(d) || examples[d->projection]) continue;
        examples[d->projection] = d->tensors.begin;
        error_append(err, " %s,", kind_names[d->projection]);
    }
    error_append(err,
                 " or a glob over names such as %s. Routers, norms and embeddings train through "
                 "lora.also_train",
                 param_saved_name(t, examples[PROJECTION_ATTENTION]).text);
    return MOIETY_BAD_INPUT;
}

/* A list of all three kinds is the default, which fits a model that lacks one of them. */
static bool is_default(const text_list *targets)
{
    unsigned kinds = 0;
    for (size_t i = 0; i < targets->count; i++) kinds |= 1U << kind_named(targets->items[i]);
    return kinds == 0 ||
           kinds == (1U << PROJECTION_ATTENTION | 1U << PROJECTION_MLP | 1U << PROJECTION_EXPERTS);
}

static moiety_status mark_targets(bool *marks, const param_table *t, const text_list *targets,
                                  moiety_error *err)
{
    const bool marks_all = is_default(targets);
    for (int64_t i = 0; i < t->count; i++)
        marks[i] = marks_all && can_be_target(t->entries[i].decl);
    if (marks_all) return MOIETY_OK;
    for (char *const *target = targets->items; target < targets->items + targets->count; target++) {
        const projection_kind kind = kind_named(*target);
        bool matched = false;
        for (int64_t i = 0; i < t->count; i++) {
            const param_decl *decl = t->entries[i].decl;
            if (can_be_target(decl) &&
                (kind ? decl->projection == kind : glob_matches(t, i, *target)))
                marks[i] = matched = true;
        }
        if (!matched) return refuse_target(t, *target, err);
    }
    return MOIETY_OK;
}

static moiety_status train_in_full(param_table *t, const char *glob, moiety_error *err)
{
    bool matched = false;
    for (int64_t i = 0; i < t->count; i++) {
        if (!glob_matches(t, i, glob)) continue;
        lora_keep_in_adapter(&t->entries[i], true);
        matched = true;
    }
    if (matched) return MOIETY_OK;
    return REFUSE(err, "'%.200s' matches no tensor; use a glob over names such as %s or %s", glob,
                  param_saved_name(t, 0).text, param_saved_name(t, 1).text);
}

static tensor_name decl_module(const param_table *t, int64_t index)
{
    return module_of(param_name(t, index, NAME_STATE_DICT));
}

/* PEFT saves whole modules, so the rest of a trained tensor's module goes into the file too, with
 * the modules inside it. */
static void complete_modules(param_table *t)
{
    for (int64_t i = 0; i < t->count; i++) {
        if (t->entries[i].frozen || params_stacked_with(t, i).begin != i) continue;
        const tensor_name module = decl_module(t, i);
        for (int64_t other = 0; other < t->count; other++) {
            param_info *p = &t->entries[other];
            if (!p->in_adapter && p->decl->module.layer == t->entries[i].decl->module.layer &&
                is_in_module(param_name(t, other, NAME_STATE_DICT).text, module.text))
                lora_keep_in_adapter(p, false);
        }
    }
}

/* One grouped GEMM computes all of a layer's experts, their gate and up projections share A, and
 * PEFT saves them as one tensor. So `marks` must be the same for all of them. */
static moiety_status check_together(const param_table *t, const bool *marks, moiety_error *err)
{
    for (int64_t i = 0; i < t->count; i++) {
        const int64_t first = params_stacked_with(t, i).begin;
        if (marks[i] != marks[first])
            return REFUSE(err,
                          "%s is matched, but %s is not; a layer's experts go together, and so do "
                          "their gate and up projections, so match both",
                          param_name(t, marks[i] ? i : first, NAME_UNSTACKED).text,
                          param_name(t, marks[i] ? first : i, NAME_UNSTACKED).text);
    }
    return MOIETY_OK;
}

/* As in PEFT, a module that trains in full gets no adapter. */
static moiety_status adapt_marked(param_table *t, const bool *marks, const lora_settings *s,
                                  moiety_error *err)
{
    for (param_decl *d = t->decls; d < t->decls + t->decl_count; d++) {
        const int parts = d->experts ? d->parts : 1;
        const int64_t rank = d->experts ? s->expert_rank : s->rank;
        for (int part = 0; part < d->parts; part += parts) {
            const int64_t index = d->tensors.begin + part;
            if (marks[index] && !t->entries[index].in_adapter)
                lora_add_pair(d, part, parts, rank, s->alpha * (double)rank / (double)s->rank);
        }
    }
    if (lora_first_pair(t, false) || lora_first_pair(t, true)) return MOIETY_OK;
    return REFUSE(err, "lora.also_train matches every target, so there would be no adapter; match "
                       "fewer tensors, or use model.freeze without LoRA");
}

moiety_status lora_choose(param_table *t, const lora_settings *settings, const char **key,
                          moiety_error *err)
{
    lora_settings s = *settings;
    if (!s.expert_rank) s.expert_rank = s.rank;
    if (s.alpha == 0) s.alpha = (double)s.rank;
    bool *marks = calloc((size_t)t->count, sizeof *marks);
    moiety_status status = marks ? MOIETY_OK : FAIL_MEMORY(err);
    lora_begin(t);
    *key = "lora.also_train";
    for (size_t i = 0; !status && i < s.also_train.count; i++)
        status = train_in_full(t, s.also_train.items[i], err);
    for (int64_t i = 0; !status && i < t->count; i++) marks[i] = !t->entries[i].frozen;
    if (!status) status = check_together(t, marks, err);
    if (!status) {
        complete_modules(t);
        *key = "lora.targets";
        status = mark_targets(marks, t, &s.targets, err);
    }
    if (!status) status = check_together(t, marks, err);
    if (!status) status = adapt_marked(t, marks, &s, err);
    free(marks);
    return status ? status : lora_finish(t, err);
}
