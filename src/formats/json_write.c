/* Writes JSON with json-c.
 *
 * json-c cannot sort keys, prints doubles with 17 digits, and caches the text in the value that it
 * serializes. So it is given a copy, with the keys in order and the text of each double set. */
#include "formats/json.h"

#include "base/file.h"
#include "base/text.h"
#include "formats/utf8.h"

#include <errno.h>
#include <locale.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

/* Writes 1.0 rather than 1, so that it reads back as a double, and 1e-5 rather than 1e-05. */
static json_object *formatted_double(double value, int digits)
{
    if (!isfinite(value)) return json_object_new_double(value);
    char text[40];
    /* Rounding the largest doubles to fewer digits would make them infinite when read back. */
    if (fabs(value) > 1e308) digits = 0;
    for (int precision = digits ? digits : 15; precision <= 17; precision++) {
        snprintf(text, sizeof text, "%.*g", precision, value);
        if (digits || strtod(text, NULL) == value) break;
    }
    char *tail = text + strcspn(text, "e");
    const size_t left = sizeof text - (size_t)(tail - text);
    if (*tail)
        snprintf(tail, left, "e%ld", strtol(tail + 1, NULL, 10));
    else if (!strchr(text, '.'))
        snprintf(tail, left, ".0");
    return json_object_new_double_s(value, text);
}

static int compare_keys(const void *left, const void *right)
{
    return strcmp(((const json_member *)left)->key, ((const json_member *)right)->key);
}

static bool styled_copy(json_object **copy, const json_object *value, json_style style);

static bool copy_members(json_object *copy, const json_object *object, json_style style)
{
    json_member *members = calloc(json_key_count(object) + 1, sizeof *members);
    if (!members) return false;
    size_t count = 0;
    const char *key;
    json_object *value;
    JSON_FOREACH (object, key, value) members[count++] = (json_member){key, value};
    if (style.sorted_keys) qsort(members, count, sizeof *members, compare_keys);
    bool ok = true;
    for (size_t i = 0; ok && i < count; i++) {
        ok = styled_copy(&value, members[i].value, style) &&
             json_object_object_add(copy, members[i].key, value) == 0;
        if (!ok) json_object_put(value);
    }
    free(members);
    return ok;
}

static bool copy_items(json_object *copy, const json_object *array, json_style style)
{
    bool ok = true;
    for (size_t i = 0; ok && i < json_item_count(array); i++) {
        json_object *item;
        ok = styled_copy(&item, json_item(array, i), style) &&
             json_object_array_add(copy, item) == 0;
        if (!ok) json_object_put(item);
    }
    return ok;
}

/* Copies `value` in `style`. Returns false if memory runs out. Release `*copy` either way. */
static bool styled_copy(json_object **copy, const json_object *value, json_style style)
{
    switch (json_object_get_type(value)) {
    case json_type_object:
        *copy = json_object_new_object();
        return *copy && copy_members(*copy, value, style);
    case json_type_array:
        *copy = json_object_new_array_ext((int)json_item_count(value) + 1);
        return *copy && copy_items(*copy, value, style);
    case json_type_double: *copy = formatted_double(json_as_double(value), style.digits); break;
    case json_type_string: {
        *copy = json_lossy_span(json_span(value));
        const text_span text = json_span(*copy);
        return *copy && utf8_valid_size(text.bytes, text.size) == text.size;
    }
    default: *copy = json_copy(value);
    }
    return *copy || !value;
}

/* json-c pads its brackets, as in `[ 1, 2 ]`. This removes the padding, but not the indentation. */
static void unpad_brackets(char *text)
{
    char *to = text;
    bool quoted = false;
    for (const char *at = text; *at;) {
        const size_t spaces = quoted ? 0 : strspn(at, " \n");
        const bool after_open = to > text && (to[-1] == '[' || to[-1] == '{');
        const bool before_close = at[spaces] == ']' || at[spaces] == '}';
        const size_t size = spaces ? spaces : 1 + (size_t)(*at == '\\');
        quoted ^= *at == '"';
        if (!spaces || after_open + before_close + (*at == ' ') < 2)
            to = (char *)memmove(to, at, size) + size;
        at += size;
    }
    *to = '\0';
}

char *json_format(const json_object *value, json_style style)
{
    const int flags = JSON_C_TO_STRING_NOSLASHESCAPE |
                      (style.compact ? 0 : JSON_C_TO_STRING_SPACED) |
                      (style.indented ? JSON_C_TO_STRING_PRETTY : 0);
    locale_t c_locale = newlocale(LC_NUMERIC_MASK, "C", (locale_t)0);
    if (!c_locale) return NULL;
    locale_t previous = uselocale(c_locale);
    json_object *copy;
    const bool copied = styled_copy(&copy, value, style);
    freelocale(uselocale(previous));
    errno = 0; /* json-c leaves a gap in the text if its buffer cannot grow. */
    const char *padded = copied ? json_object_to_json_string_ext(copy, flags) : NULL;
    char *text = padded && errno != ENOMEM ? strdup(padded) : NULL;
    json_object_put(copy);
    if (text && !style.compact) unpad_brackets(text);
    return text;
}

char *json_line(const json_object *value)
{
    return json_format(value, (json_style){.digits = 10});
}

char *json_file_text(const json_object *value)
{
    char *body = json_format(value, (json_style){.indented = true, .sorted_keys = true});
    char *text = body ? text_format("%s\n", body) : NULL;
    free(body);
    return text;
}

moiety_status json_write_file(const json_object *value, const char *path, moiety_error *err)
{
    char *text = json_file_text(value);
    if (!text) return FAIL_MEMORY(err);
    const moiety_status status = file_write_all(path, text, strlen(text), err);
    free(text);
    return status;
}

json_excerpt json_quote(const json_object *value)
{
    json_excerpt out;
    char *text = json_format(value, (json_style){0});
    if (snprintf(out.text, sizeof out.text, "%s", text ? text : "...") >= (int)sizeof out.text)
        memcpy(out.text + utf8_valid_size(out.text, sizeof out.text - 4), "...", 4);
    free(text);
    return out;
}

json_excerpt json_quote_key(const json_object *object, const char *key)
{
    return json_has(object, key) ? json_quote(json_object_object_get(object, key))
                                 : (json_excerpt){"not set"};
}
