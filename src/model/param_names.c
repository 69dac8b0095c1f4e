/* Builds the full names of tensors. */
#include "model/param_names.h"

#include <stdio.h>
#include <string.h>

static tensor_name joined(const char *a, const char *b, const char *c, const char *d)
{
    tensor_name name;
    snprintf(name.text, sizeof name.text, "%s%s%s%s", a, b, c, d);
    return name;
}

static tensor_name declared_name_of(const param_decl *decl, int part)
{
    return joined(decl->prefix, decl->experts ? "#." : "", decl->names[part], decl->suffix);
}

tensor_name param_declared_name(const param_info *p)
{
    return declared_name_of(p->decl, p->part);
}

int64_t param_find(const param_table *t, module_id module, const char *declared_name)
{
    for (const param_decl *decl = t->decls; decl < t->decls + t->base_decl_count; decl++) {
        if (decl->module.kind != module.kind || decl->module.layer != module.layer) continue;
        for (int part = 0; part < decl->parts; part++) {
            if (strcmp(declared_name_of(decl, part).text, declared_name) == 0)
                return decl->tensors.begin + part;
        }
    }
    return -1;
}

tensor_name block_name_pattern(const family *f, const char *declared_name, name_form form)
{
    const char *prefix = f->block_prefix ? f->block_prefix : "model.layers.#.";
    for (const name_rule *rule = f->names; rule < f->names + MAX_NAME_RULES && rule->declared;
         rule++) {
        const size_t length = strlen(rule->declared);
        if (strncmp(declared_name, rule->declared, length) != 0) continue;
        const bool differs = form == NAME_STATE_DICT && rule->in_state_dict;
        return joined(prefix, differs ? rule->in_state_dict : rule->saved, declared_name + length,
                      "");
    }
    return joined(prefix, declared_name, "", "");
}

tensor_name fill_name_pattern(const char *pattern, int32_t layer, int32_t expert)
{
    tensor_name name = {{0}};
    char *out = name.text;
    for (int32_t number = layer; *pattern; pattern++) {
        if (*pattern != '#') {
            *out++ = *pattern;
            continue;
        }
        out += snprintf(out, (size_t)(name.text + sizeof name.text - out), "%d", number);
        number = expert;
    }
    return name;
}

static bool starts_with(const char *name, const char *prefix)
{
    return strncmp(name, prefix, strlen(prefix)) == 0;
}

static tensor_name with_wrapping(const char *name, bool wraps)
{
    const char *own = starts_with(name, WRAPPED_PREFIX) ? WRAPPED_PREFIX : UNWRAPPED_PREFIX;
    if (!starts_with(name, own)) return joined(name, "", "", "");
    return joined(wraps ? WRAPPED_PREFIX : UNWRAPPED_PREFIX, name + strlen(own), "", "");
}

const char *with_saved_prefix(const param_table *t, const char *name, tensor_name *storage)
{
    const bool fits = strlen(name) + sizeof WRAPPED_PREFIX < sizeof *storage;
    if (!fits || !wrapper_around(t->spec.family->model_type)) return name;
    *storage = with_wrapping(name, t->spec.wrapper);
    return storage->text;
}

static tensor_name unwrapped_pattern(const family *f, const param_decl *decl, int part,
                                     name_form form)
{
    if (decl->module.kind != MODULE_BLOCK) return declared_name_of(decl, part);
    const bool stacked = decl->experts && form != NAME_UNSTACKED &&
                         (form == NAME_STATE_DICT || f->moe.saves_stacked);
    const tensor_name declared =
        stacked ? joined(decl->prefix, decl->stacked_name, decl->stacked_suffix, "")
                : declared_name_of(decl, part);
    return block_name_pattern(f, declared.text, form);
}

tensor_name param_name_pattern(const param_table *t, const param_decl *decl, int part,
                               name_form form)
{
    const tensor_name name = unwrapped_pattern(t->spec.family, decl, part, form);
    const bool wraps = form == NAME_SAVED ? t->spec.wrapper != NULL : t->has_wrapped_modules;
    return wraps ? with_wrapping(name.text, true) : name;
}

tensor_name module_of(tensor_name name)
{
    char *dot = strrchr(name.text, '.');
    *(dot ? dot : name.text) = '\0';
    return name;
}

bool is_in_module(const char *name, const char *module)
{
    return starts_with(name, module) && name[strlen(module)] == '.';
}

tensor_name peft_name(const char *name, lora_factor factor)
{
    static const char *const suffixes[] = {"", ".lora_A.weight", ".lora_B.weight"};
    tensor_name full;
    snprintf(full.text, sizeof full.text, PEFT_PREFIX "%.120s%s", name, suffixes[factor]);
    return full;
}

tensor_name param_name(const param_table *t, int64_t index, name_form form)
{
    const param_info *p = &t->entries[index];
    const param_decl *decl = p->decl;
    const int32_t layer = decl->module.layer;
    if (!decl->factor)
        return fill_name_pattern(param_name_pattern(t, decl, p->part, form).text, layer, p->expert);
    const param_decl *matrix = &t->decls[decl->adapted_decl];
    const int part = matrix->pairs[decl->adapted_pair].first_part + p->part;
    const tensor_name pattern =
        param_name_pattern(t, matrix, part, decl->experts ? NAME_UNSTACKED : NAME_STATE_DICT);
    return peft_name(module_of(fill_name_pattern(pattern.text, layer, p->expert)).text,
                     decl->factor);
}
