/* Checks the options of tokenizer.json components, and dispatches on their type. */
#include "tokenizer/components.h"

#include "formats/utf8.h"

#include <stdio.h>

static bool has_type(const json_object *value, char letter)
{
    if (!value) return letter >= 'a';
    switch (letter | 0x20) {
    case 's': return json_object_is_type(value, json_type_string);
    case 'b': return json_object_is_type(value, json_type_boolean);
    case 'i': return json_object_is_type(value, json_type_int) && json_as_int(value) >= 0;
    case 'n': return json_is_number(value);
    case 'a': return json_object_is_type(value, json_type_array);
    default: return json_object_is_type(value, json_type_object);
    }
}

static bool is_known_option(const char *options, const char *key)
{
    const size_t length = strlen(key);
    for (const char *at = options; length && (at = strstr(at, key)); at++) {
        if ((at == options || at[-1] == ' ') && at[length] == ':') return true;
    }
    return strcmp(key, "type") == 0;
}

moiety_status check_component_options(const json_object *component, const char *options,
                                      moiety_error *err)
{
    const char *key;
    json_object *value;
    JSON_FOREACH ((json_object *)component, key, value) {
        if (!is_known_option(options, key))
            return REFUSE(err, "the option \"%.200s\" is not supported" USE_NPY_HINT, key);
    }
    for (const char *at = options, *colon; (colon = strchr(at, ':')); at = colon + 2) {
        char name[40];
        at += strspn(at, " ");
        snprintf(name, sizeof name, "%.*s", (int)(colon - at), at);
        value = json_object_object_get(component, name);
        if (!has_type(value, colon[1]))
            return REFUSE(err, "%s is %s; save the file again with the tokenizers library", name,
                          json_quote_key(component, name).text);
    }
    return MOIETY_OK;
}

static moiety_status read_sequence(const component_role *role, const json_object *component,
                                   void *target, moiety_error *err)
{
    char options[32];
    snprintf(options, sizeof options, "%s:A", role->sequence_key);
    moiety_status status = check_component_options(component, options, err);
    if (status) error_prefix(err, "%s Sequence", role->name);
    const json_object *list = json_object_object_get(component, role->sequence_key);
    for (size_t i = 0; !status && i < json_item_count(list); i++)
        status = component_read(role, json_item(list, i), target, err);
    return status;
}

moiety_status component_read(const component_role *role, const json_object *component, void *target,
                             moiety_error *err)
{
    if (!component) return MOIETY_OK;
    const char *type = option_text(component, "type").bytes;
    if (type && strcmp(type, "Sequence") == 0) return read_sequence(role, component, target, err);
    for (const component_type *known = role->types; type && known->type; known++) {
        if (strcmp(type, known->type) != 0) continue;
        moiety_status status = check_component_options(component, known->options, err);
        if (!status && known->read) status = known->read(target, component, err);
        if (status) error_prefix(err, "%s %s", role->name, type);
        return status;
    }
    return REFUSE(err, "the %s %.200s is not supported" USE_NPY_HINT, role->name,
                  type ? type : json_quote(component).text);
}

moiety_status component_compile_pattern(text_pattern **out, const json_object *component,
                                        moiety_error *err)
{
    const json_object *pattern = json_object_object_get(component, "pattern");
    const bool literal = json_object_object_get(pattern, "String");
    moiety_status status = check_component_options(pattern, literal ? "String:S" : "Regex:S", err);
    if (status) return status;
    const json_object *text = json_object_object_get(pattern, literal ? "String" : "Regex");
    status = pattern_compile(out, json_as_string(text), json_span(text).size, literal, err);
    if (status != MOIETY_BAD_INPUT) return status;
    error_prefix(err, "in the pattern %s", json_quote(text).text);
    error_append(err, USE_NPY_HINT);
    return status;
}

moiety_status option_choice(int *out, const json_object *component, const char *key,
                            const char *const *choices, moiety_error *err)
{
    const char *value = option_text(component, key).bytes;
    for (*out = 0; choices[*out]; ++*out) {
        if (!value || strcmp(value, choices[*out]) == 0) return MOIETY_OK;
    }
    return REFUSE(err, "the %s \"%.200s\" is not supported" USE_NPY_HINT, key, value);
}

moiety_status metaspace_prepend_scheme(int *out, const json_object *component, moiety_error *err)
{
    static const char *const schemes[] = {"always", "first", "never", NULL};
    const text_span replacement = option_text(component, "replacement");
    const char *after = replacement.bytes;
    if (replacement.size) utf8_next(&after);
    if (!replacement.size || after != replacement.bytes + replacement.size)
        return REFUSE(err, "replacement is \"%.200s\"; make it one character", replacement.bytes);
    const moiety_status status = option_choice(out, component, "prepend_scheme", schemes, err);
    if (!option_flag(component, "add_prefix_space", true)) *out = PREPEND_NEVER;
    return status;
}
