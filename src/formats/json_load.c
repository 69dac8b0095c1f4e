/* From JSON text to Jansson's values. */
#include "formats/json_load.h"

#include "formats/json_scan.h"
#include "formats/utf8.h"

#include <errno.h>
#include <locale.h>
#include <math.h>
#include <stdlib.h>

typedef struct {
    json_scanner scanner;
    bool allows_zeros, lacks_memory;
    int depth;
    locale_t plain;
    byte_buffer texts; /* the keys that lead to the value being read, and then its own text */
    json_t *object;    /* whose members are being read */
} loader;

/* Each function gives NULL or false after a failure. */
static json_t *load_value(loader *l);

static bool has_memory(loader *l, bool has)
{
    l->lacks_memory |= !has;
    return has;
}

static json_t *made(loader *l, json_t *value)
{
    return has_memory(l, value) ? value : NULL;
}

static bool add_unescaped(loader *l, text_span written, bool allows_zeros)
{
    if (!has_memory(l, buffer_reserve(&l->texts, written.size))) return false;
    char *text = l->texts.bytes + l->texts.size;
    size_t size;
    if (unescape_json(text, &size, written))
        return scan_fail(&l->scanner, "a string without half a character");
    if (!allows_zeros && memchr(text, 0, size))
        return scan_fail(&l->scanner, "a string without \\u0000");
    l->texts.size += size;
    return true;
}

static json_t *load_string(loader *l)
{
    const size_t start = l->texts.size;
    text_span written;
    if (!scan_string(&l->scanner, &written) || !add_unescaped(l, written, l->allows_zeros))
        return NULL;
    json_t *value = json_stringn_nocheck(l->texts.bytes + start, l->texts.size - start);
    l->texts.size = start;
    return made(l, value);
}

static json_t *load_not_finite(loader *l, const char *word)
{
    if (!scan_allows_depth(&l->scanner, l->depth + 1)) return NULL;
    json_t *object = json_object();
    if (has_memory(l, !json_object_set_new(object, "__float__", json_string(word)))) return object;
    json_decref(object);
    return NULL;
}

static json_t *load_number(loader *l)
{
    json_scanner *s = &l->scanner;
    const char *start = s->at;
    if (!scan_value(s)) return NULL;
    const size_t size = (size_t)(s->at - start);
    if (!has_memory(l, buffer_reserve(&l->texts, size + 1))) return NULL;
    char *text = memcpy(l->texts.bytes + l->texts.size, start, size);
    text[size] = '\0';
    const char *digits = text + (*text == '-');
    const size_t count = strspn(digits, "0123456789");
    if (count == 0) return load_not_finite(l, text);
    errno = 0;
    const json_int_t integer = strtoll(text, NULL, 10);
    const bool whole = !digits[count] && errno == 0;
    const double real = whole ? 0 : strtod_l(text, NULL, l->plain);
    if (count > 1 && *digits == '0')
        scan_fail(s, "a number that does not start with 0");
    else if (!isfinite(real))
        scan_fail(s, "a number below 1e308");
    if (!s->expected) return made(l, whole ? json_integer(integer) : json_real(real));
    s->at = start;
    return NULL;
}

static bool load_member(void *user, json_scanner *s, text_span key)
{
    loader *l = user;
    json_t *object = l->object;
    const size_t start = l->texts.size;
    if (!add_unescaped(l, key, false)) return false;
    const size_t size = l->texts.size - start;
    if (json_object_getn(object, l->texts.bytes + start, size)) {
        s->at = key.bytes - 1;
        return scan_fail(s, "no key twice");
    }
    json_t *value = load_value(l);
    l->object = object;
    l->texts.size = start;
    return value && has_memory(l, !json_object_setn_new_nocheck(object, l->texts.bytes + start,
                                                                size, value));
}

static bool load_items(loader *l, json_t *list)
{
    json_scanner *s = &l->scanner;
    if (scan_mark(s, "]")) return true;
    do {
        json_t *item = load_value(l);
        if (!item || !has_memory(l, !json_array_append_new(list, item))) return false;
    } while (scan_mark(s, ","));
    return scan_word(s, "]") || scan_fail(s, "a comma or ]");
}

static json_t *load_container(loader *l, json_t *container)
{
    if (!made(l, container)) return NULL;
    l->object = container;
    bool well = scan_allows_depth(&l->scanner, ++l->depth);
    well = well && (json_is_array(container) ? load_items(l, container)
                                             : scan_members(&l->scanner, load_member, l));
    l->depth--;
    if (well) return container;
    json_decref(container);
    return NULL;
}

static json_t *load_value(loader *l)
{
    json_scanner *s = &l->scanner;
    if (scan_mark(s, "\"")) return load_string(l);
    if (scan_word(s, "{")) return load_container(l, json_object());
    if (scan_word(s, "[")) return load_container(l, json_array());
    if (scan_word(s, "true")) return json_true();
    if (scan_word(s, "false")) return json_false();
    return scan_word(s, "null") ? json_null() : load_number(l);
}

static moiety_status refuse_syntax(const json_scanner *s, const char *text, moiety_error *err)
{
    enum { SHOWN = 24 };
    size_t line = 1, shown = 0;
    for (const char *at = text; at < s->at; at++) line += *at == '\n';
    while (shown < SHOWN && s->at + shown < s->end && (unsigned char)s->at[shown] >= ' ') shown++;
    shown = utf8_valid_size(s->at, shown);
    error_set(err, "%zu: not valid JSON: expected %s", line, s->expected);
    if (s->at == s->end) error_append(err, ", but the text ends");
    if (shown) error_append(err, " near '%.*s'", (int)shown, s->at);
    return MOIETY_BAD_INPUT;
}

moiety_status json_load_text(json_t **out, const char *text, size_t size, bool allows_zeros,
                             moiety_error *err)
{
    *out = NULL;
    if (!text) text = "";
    const size_t valid = utf8_valid_size(text, size);
    if (valid < size)
        return refuse_syntax(&(json_scanner){text + valid, text + size, "UTF-8"}, text, err);
    loader l = {{text, text + size}, allows_zeros, .plain = newlocale(LC_NUMERIC_MASK, "C", 0)};
    if (!l.plain) return FAIL_MEMORY(err);
    json_t *value = load_value(&l);
    freelocale(l.plain);
    buffer_free(&l.texts);
    if (value) scan_spaces(&l.scanner);
    if (value && (l.scanner.at == l.scanner.end || scan_fail(&l.scanner, "nothing more"))) {
        *out = value;
        return MOIETY_OK;
    }
    json_decref(value);
    return l.lacks_memory ? FAIL_MEMORY(err) : refuse_syntax(&l.scanner, text, err);
}

json_t *json_load_own(const char *text)
{
    json_t *value;
    json_load_text(&value, text, strlen(text), true, NULL);
    return value;
}
