/* Reading and checking the parts of a tokenizer.json. */
#include "tokenizer/parts.h"

#include "formats/utf8.h"

#include <stdio.h>

static bool has_kind(const json_object *value, char letter)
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

static bool is_listed(const char *options, const char *key)
{
    const size_t length = strlen(key);
    for (const char *at = options; length && (at = strstr(at, key)); at++) {
        if ((at == options || at[-1] == ' ') && at[length] == ':') return true;
    }
    return strcmp(key, "type") == 0;
}

moiety_status part_check_options(const json_object *part, const char *options, moiety_error *err)
{
    const char *key;
    json_object *value;
    JSON_FOREACH ((json_object *)part, key, value) {
        if (!is_listed(options, key))
            return REFUSE(err, "the option \"%.200s\" is not supported" USE_NPY, key);
    }
    for (const char *at = options, *colon; (colon = strchr(at, ':')); at = colon + 2) {
        char name[40];
        at += strspn(at, " ");
        snprintf(name, sizeof name, "%.*s", (int)(colon - at), at);
        value = json_object_object_get(part, name);
        if (!has_kind(value, colon[1]))
            return REFUSE(err, "%s is %s; save the file again with the tokenizers library", name,
                          json_quote_key(part, name).text);
    }
    return MOIETY_OK;
}

static moiety_status read_sequence(const part_role *role, const json_object *part, void *into,
                                   moiety_error *err)
{
    char options[32];
    snprintf(options, sizeof options, "%s:A", role->sequence_key);
    moiety_status status = part_check_options(part, options, err);
    if (status) error_prefix(err, "%s Sequence", role->name);
    const json_object *list = json_object_object_get(part, role->sequence_key);
    for (size_t i = 0; !status && i < json_item_count(list); i++)
        status = part_read(role, json_item(list, i), into, err);
    return status;
}

moiety_status part_read(const part_role *role, const json_object *part, void *into,
                        moiety_error *err)
{
    if (!part) return MOIETY_OK;
    const char *type = part_text(part, "type").bytes;
    if (type && strcmp(type, "Sequence") == 0) return read_sequence(role, part, into, err);
    for (const part_type *known = role->types; type && known->type; known++) {
        if (strcmp(type, known->type) != 0) continue;
        moiety_status status = part_check_options(part, known->options, err);
        if (!status && known->read) status = known->read(into, part, err);
        if (status) error_prefix(err, "%s %s", role->name, type);
        return status;
    }
    return REFUSE(err, "the %s %.200s is not supported" USE_NPY, role->name,
                  type ? type : json_quote(part).text);
}

moiety_status part_pattern(text_pattern **out, const json_object *part, moiety_error *err)
{
    const json_object *pattern = json_object_object_get(part, "pattern");
    const bool literal = json_object_object_get(pattern, "String");
    moiety_status status = part_check_options(pattern, literal ? "String:S" : "Regex:S", err);
    if (status) return status;
    const json_object *text = json_object_object_get(pattern, literal ? "String" : "Regex");
    status = pattern_compile(out, json_as_string(text), json_span(text).size, literal, err);
    if (status != MOIETY_BAD_INPUT) return status;
    error_prefix(err, "in the pattern %s", json_quote(text).text);
    error_append(err, USE_NPY);
    return status;
}

moiety_status part_choice(int *out, const json_object *part, const char *key,
                          const char *const *choices, moiety_error *err)
{
    const char *value = part_text(part, key).bytes;
    for (*out = 0; choices[*out]; ++*out) {
        if (!value || strcmp(value, choices[*out]) == 0) return MOIETY_OK;
    }
    return REFUSE(err, "the %s \"%.200s\" is not supported" USE_NPY, key, value);
}

moiety_status part_prepend_scheme(int *out, const json_object *part, moiety_error *err)
{
    static const char *const schemes[] = {"always", "first", "never", NULL};
    const text_span mark = part_text(part, "replacement");
    const char *after = mark.bytes;
    if (mark.size) utf8_next(&after);
    if (!mark.size || after != mark.bytes + mark.size)
        return REFUSE(err, "replacement is \"%.200s\"; make it one character", mark.bytes);
    const moiety_status status = part_choice(out, part, "prepend_scheme", schemes, err);
    if (!part_flag(part, "add_prefix_space", true)) *out = PREPEND_NEVER;
    return status;
}
