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
    for (const param_decl *decl = t->decls; decl < t->decls + t->decl_count; decl++) {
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

tensor_name param_name(const param_table *t, int64_t index, name_form form)
{
    const param_info *p = &t->entries[index];
    const param_decl *decl = p->decl;
    const family *f = t->spec.family;
    if (decl->module.kind != MODULE_BLOCK) return param_declared_name(p);
    const bool stacked = decl->experts && (form == NAME_STATE_DICT || f->moe.saves_stacked);
    const tensor_name declared =
        stacked ? joined(decl->prefix, decl->stacked_name, decl->stacked_suffix, "")
                : param_declared_name(p);
    return fill_name_pattern(block_name_pattern(f, declared.text, form).text, decl->module.layer,
                             p->expert);
}
