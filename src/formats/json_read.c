/* Parsing JSON with json-c.
 *
 * A first pass over the text applies the limits, and rewrites or refuses what json-c would silently
 * change. It clamps large integers, cuts keys at U+0000, and turns lone surrogates into U+FFFD. In
 * version 0.16 it does that to valid characters too, if their low 16 bits look like a surrogate. */
#include "formats/json.h"

#include "base/file.h"
#include "formats/encoding.h"
#include "formats/utf8.h"

#include <ctype.h>
#include <stdlib.h>

enum { MAX_OBJECTS = 1 << 20 }; /* json-c takes almost a kilobyte for each */
enum { ESCAPE_SIZE = 6 };       /* of \uXXXX */

typedef struct {
    json_limits limits;
    const char *copied, *end; /* the input before `copied` is in `out` */
    byte_buffer out;
    const char *problem; /* a syntax error, at which `out` ends */
    size_t values, objects;
    int depth;
} first_pass;

static void replace(first_pass *p, const char *at, size_t size, const char *with)
{
    buffer_add(&p->out, p->copied, (size_t)(at - p->copied));
    buffer_add(&p->out, with, strlen(with));
    p->copied = at + size;
}

/* Returns the end of the input, so that the pass stops. */
static const char *stop_at(first_pass *p, const char *at, const char *problem)
{
    replace(p, at, (size_t)(p->end - at), "");
    p->problem = problem;
    return p->end;
}

/* The UTF-16 code unit of the \uXXXX at `at`, or -1 if there is none. */
static int32_t escaped_unit(const char *at, const char *end)
{
    if (end - at < ESCAPE_SIZE || at[0] != '\\' || at[1] != 'u') return -1;
    int32_t unit = 0;
    for (int i = 2; i < ESCAPE_SIZE; i++) {
        if (!isxdigit((unsigned char)at[i])) return -1;
        unit = unit << 4 | ((at[i] & 15) + (at[i] > '9' ? 9 : 0));
    }
    return unit;
}

static void rewrite_escapes(first_pass *p, const char *at, const char *close)
{
    const char *next = close + 1;
    while (next < p->end && isspace((unsigned char)*next)) next++;
    const bool is_key = next < p->end && *next == ':';
    for (; !p->problem && (at = memchr(at, '\\', (size_t)(close - at))); at += 2) {
        const int32_t unit = escaped_unit(at, close);
        if (unit == 0 && !p->limits.allows_nul)
            stop_at(p, at, "a string holds \\u0000");
        else if (unit == 0 && is_key)
            replace(p, at, ESCAPE_SIZE, JSON_KEY_NUL);
        if (!is_surrogate(unit)) continue;
        const int32_t code = surrogates_join(unit, escaped_unit(at + ESCAPE_SIZE, close));
        if (code < 0 && p->limits.allows_lone_surrogates)
            replace(p, at, 1, JSON_BAD_ESCAPE);
        else if (code < 0)
            stop_at(p, at, "a string holds half a character (a lone surrogate)");
        if (code < 0) continue;
        if (is_surrogate(code & 0xffff)) {
            char bytes[5] = "";
            utf8_encode(code, bytes);
            replace(p, at, 2 * (size_t)ESCAPE_SIZE, bytes);
        }
        at += ESCAPE_SIZE;
    }
}

/* `start` is after the opening quote. Returns the position after the closing one. */
static const char *pass_string(first_pass *p, const char *start)
{
    bool has_unit = false;
    for (const char *at = start; at < p->end; at++) {
        if (*at == '\\' && at + 1 < p->end) {
            has_unit |= *++at == 'u';
        } else if (*at == '"') {
            if (has_unit) rewrite_escapes(p, start, at);
            return at + 1;
        } else if ((unsigned char)*at < ' ') {
            return stop_at(p, at, "a string lacks its closing quote, or holds a control character");
        }
    }
    return stop_at(p, p->end, "a string lacks its closing quote");
}

static const char *pass_number(first_pass *p, const char *start)
{
    static const char largest[] = "9223372036854775807";
    const char *at = start;
    bool is_integer = true;
    for (; at < p->end && (isdigit((unsigned char)*at) || (*at && strchr(".eE+-", *at))); at++)
        is_integer &= isdigit((unsigned char)*at) != 0;
    const size_t digits = (size_t)(at - start), most = strlen(largest);
    if (is_integer && (digits > most || (digits == most && memcmp(start, largest, most) > 0)))
        replace(p, at, 0, ".0");
    return at;
}

/* An empty array or object counts as holding one value. */
static void run_first_pass(first_pass *p)
{
    const char *at = p->copied;
    while (at < p->end && !p->problem && p->depth <= p->limits.depth &&
           p->values <= p->limits.values) {
        const char c = *at++;
        const bool opens = c == '[' || c == '{';
        p->values += opens || c == ',';
        p->objects += c == '{';
        p->depth += opens - (p->depth > 0 && (c == ']' || c == '}'));
        if (c == '"') at = pass_string(p, at);
        if (c >= '0' && c <= '9') at = pass_number(p, at - 1);
        if (c == '\'') at = stop_at(p, at - 1, "strings need double quotes");
        if (c == '\0') at = stop_at(p, at - 1, "unexpected zero byte");
    }
    if (!p->problem) replace(p, at, 0, "");
    buffer_add(&p->out, "", 1);
}

static moiety_status check_limits(const first_pass *p, const char *name, moiety_error *err)
{
    if (p->depth > p->limits.depth)
        return REFUSE(err, "%s nests deeper than the limit of %d levels; is it the right file?",
                      name, p->limits.depth);
    if (p->values > p->limits.values)
        return REFUSE(err, "%s has more values than the limit of %zu; is it the right file?", name,
                      p->limits.values);
    if (p->objects > MAX_OBJECTS)
        return REFUSE(err, "%s has more objects than the limit of %d; is it the right file?", name,
                      MAX_OBJECTS);
    return buffer_status(&p->out, err);
}

static json_syntax_error locate(const char *problem, const char *text, size_t offset, bool at_end)
{
    json_syntax_error found = {.problem = problem, .line = 1, .column = 1, .at_end = at_end};
    for (size_t i = 0; i < offset; i++) {
        found.line += text[i] == '\n';
        found.column = text[i] == '\n' ? 1 : found.column + !utf8_continues(text[i]);
    }
    return found;
}

/* json-c's error comes first, unless it is only that the first pass has cut the text short. */
static moiety_status run_tokener(json_object **out, const first_pass *p, size_t size,
                                 json_syntax_error *syntax, moiety_error *err)
{
    struct json_tokener *tokener = json_tokener_new_ex(p->limits.depth + 1);
    if (!tokener) return FAIL_MEMORY(err);
    json_tokener_set_flags(tokener, JSON_TOKENER_STRICT);
    *out = json_tokener_parse_ex(tokener, p->out.bytes, (int)p->out.size);
    const enum json_tokener_error error = json_tokener_get_error(tokener);
    const size_t parsed = json_tokener_get_parse_end(tokener), length = p->out.size - 1;
    json_tokener_free(tokener);
    if (!error && !p->problem && parsed >= length) return MOIETY_OK;
    json_object_put(*out);
    *out = NULL;
    /* When an allocation fails, json-c stops early without setting an error. */
    if (!error && parsed < length) return FAIL_MEMORY(err);
    const bool reached_end = parsed >= length;
    *syntax = locate(reached_end && p->problem ? p->problem : json_tokener_error_desc(error),
                     p->out.bytes, reached_end ? length : parsed, reached_end && length >= size);
    return MOIETY_BAD_INPUT;
}

moiety_status json_parse(json_object **out, text_span text, const char *name, json_limits limits,
                         json_syntax_error *syntax, moiety_error *err)
{
    *out = NULL;
    json_syntax_error unread;
    if (!syntax) syntax = &unread;
    *syntax = (json_syntax_error){0};
    if (text.size > limits.bytes)
        return REFUSE(err, "%s is larger than the limit of %zu bytes; is it the right file?", name,
                      limits.bytes);
    const size_t valid = utf8_valid_size(text.bytes, text.size);
    first_pass p = {.limits = limits, .copied = text.bytes, .end = text.bytes + valid, .values = 1};
    buffer_reserve(&p.out, valid + 1);
    run_first_pass(&p);
    moiety_status status = check_limits(&p, name, err);
    if (!status && valid < text.size) {
        *syntax = locate("the text is not UTF-8", text.bytes, valid, false);
        status = MOIETY_BAD_INPUT;
    }
    if (!status) status = run_tokener(out, &p, text.size, syntax, err);
    buffer_free(&p.out);
    if (!syntax->problem) return status;
    return REFUSE(err,
                  "%s:%zu: not valid JSON at column %zu: %s; fix that line, or copy the file again",
                  name, syntax->line, syntax->column, syntax->problem);
}

moiety_status json_parse_object(json_object **out, const char *bytes, size_t size, const char *name,
                                json_limits limits, moiety_error *err)
{
    *out = NULL;
    byte_buffer text = {0};
    moiety_status status = transcode_all(&text, bytes, size, name, err);
    if (!status)
        status = json_parse(out, (text_span){text.bytes, text.size}, name, limits, NULL, err);
    buffer_free(&text);
    if (status || json_object_is_type(*out, json_type_object)) return status;
    const char *what = json_object_is_type(*out, json_type_array) ? "a list" : "a single value";
    json_object_put(*out);
    *out = NULL;
    return REFUSE(err, "%s holds %s; it must hold an object, {...}", name, what);
}

moiety_status json_read_object(json_object **out, const char *path, json_limits limits,
                               moiety_error *err)
{
    *out = NULL;
    char *bytes;
    size_t size;
    moiety_status status = file_read_all(path, limits.bytes, &bytes, &size, err);
    if (!status) status = json_parse_object(out, bytes, size, path, limits, err);
    free(bytes);
    return status;
}
