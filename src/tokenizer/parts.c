/* Reading and checking the parts of a tokenizer.json. */
#include "tokenizer/parts.h"

#include "formats/utf8.h"

#include <stdio.h>

static bool has_kind(const json_t *value, char letter)
{
    if (!value || json_is_null(value)) return letter >= 'a';
    switch (letter | 0x20) {
    case 's': return json_is_string(value);
    case 'b': return json_is_boolean(value);
    case 'i': return json_is_integer(value) && json_integer_value(value) >= 0;
    case 'n': return json_is_number(value);
    case 'a': return json_is_array(value);
    default: return json_is_object(value);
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

moiety_status part_check_options(const json_t *part, const char *options, moiety_error *err)
{
    const char *key;
    json_t *value;
    json_object_foreach ((json_t *)part, key, value) {
        if (!is_listed(options, key))
            return REFUSE(err, "the option \"%.200s\" is not supported" USE_NPY, key);
    }
    for (const char *at = options, *colon; (colon = strchr(at, ':')); at = colon + 2) {
        char name[40];
        at += strspn(at, " ");
        snprintf(name, sizeof name, "%.*s", (int)(colon - at), at);
        value = json_object_get(part, name);
        if (!has_kind(value, colon[1]))
            return REFUSE(err, "%s is %s; save the file again with the tokenizers library", name,
                          json_quote(value).text);
    }
    return MOIETY_OK;
}

static moiety_status read_sequence(const part_role *role, const json_t *part, void *into,
                                   moiety_error *err)
{
    char options[32];
    snprintf(options, sizeof options, "%s:A", role->sequence_key);
    moiety_status status = part_check_options(part, options, err);
    if (status) error_prefix(err, "%s Sequence", role->name);
    const json_t *list = json_object_get(part, role->sequence_key);
    for (size_t i = 0; !status && i < json_array_size(list); i++)
        status = part_read(role, json_array_get(list, i), into, err);
    return status;
}

moiety_status part_read(const part_role *role, const json_t *part, void *into, moiety_error *err)
{
    if (!part || json_is_null(part)) return MOIETY_OK;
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

moiety_status part_pattern(text_pattern **out, const json_t *part, moiety_error *err)
{
    const json_t *pattern = json_object_get(part, "pattern");
    const bool literal = json_object_get(pattern, "String");
    moiety_status status = part_check_options(pattern, literal ? "String:S" : "Regex:S", err);
    if (status) return status;
    const json_t *text = json_object_get(pattern, literal ? "String" : "Regex");
    status = pattern_compile(out, json_string_value(text), json_string_length(text), literal, err);
    if (status != MOIETY_BAD_INPUT) return status;
    error_prefix(err, "in the pattern %s", json_quote(text).text);
    error_append(err, USE_NPY);
    return status;
}

moiety_status part_choice(int *out, const json_t *part, const char *key, const char *const *choices,
                          moiety_error *err)
{
    const char *value = part_text(part, key).bytes;
    for (*out = 0; choices[*out]; ++*out) {
        if (!value || strcmp(value, choices[*out]) == 0) return MOIETY_OK;
    }
    return REFUSE(err, "the %s \"%.200s\" is not supported" USE_NPY, key, value);
}

moiety_status part_prepend_scheme(int *out, const json_t *part, moiety_error *err)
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
