/* Prepares a JSON text for json-c, in one pass over its strings, numbers and punctuation.
 *
 * json-c clamps large integers, truncates keys at U+0000, and turns lone surrogates into U+FFFD.
 * Version 0.16 also replaces a valid surrogate pair whose character has a surrogate's low 16 bits.
 * Each of these is rewritten here, or reported as a syntax error. */
#include "formats/json_prepare.h"

#include "formats/utf8.h"

#include <ctype.h>

enum { ESCAPE_SIZE = 6 }; /* the length of \uXXXX */

/* The offsets at which the two texts continue after a replacement. */
typedef struct {
    size_t in_text, in_input;
} edit;

typedef struct {
    json_prepared *out;
    const char *copied; /* The input before this position has been appended to the text. */
    const char *end;    /* the end of the input's valid UTF-8 */
} rewriter;

static void copy_up_to(rewriter *r, const char *at)
{
    buffer_add(&r->out->text, r->copied, (size_t)(at - r->copied));
    r->copied = at;
}

static void replace(rewriter *r, const char *at, size_t size, const char *with)
{
    copy_up_to(r, at);
    buffer_add(&r->out->text, with, strlen(with));
    r->copied += size;
    const edit made = {r->out->text.size, (size_t)(r->copied - r->out->input.bytes)};
    buffer_add(&r->out->edits, &made, sizeof made);
}

/* Ends the text at a syntax error. Returns the end of the input, so that the pass stops. */
static const char *stop_at(rewriter *r, const char *at, const char *problem)
{
    copy_up_to(r, at);
    r->out->problem = problem;
    return r->end;
}

/* Returns the first character from `at` on that is not white space, or 0 if there is none. */
static char next_token(const rewriter *r, const char *at)
{
    while (at < r->end && isspace((unsigned char)*at)) at++;
    if (at == r->end) return '\0';
    return *at;
}

/* Returns the UTF-16 code unit of the \uXXXX at `at`, or -1 if there is no such escape. */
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

/* Rewrites the escapes of the string from `at` to its closing quote `close`. */
static void rewrite_escapes(rewriter *r, const char *at, const char *close)
{
    const json_limits limits = r->out->limits;
    const bool is_key = next_token(r, close + 1) == ':';
    for (; !r->out->problem && (at = memchr(at, '\\', (size_t)(close - at))); at += 2) {
        const int32_t unit = escaped_unit(at, close);
        if (unit == 0 && !limits.allows_nul)
            stop_at(r, at, "a string holds \\u0000");
        else if (unit == 0 && is_key)
            replace(r, at, ESCAPE_SIZE, JSON_KEY_NUL);
        if (!is_surrogate(unit)) continue;
        const int32_t code = surrogates_join(unit, escaped_unit(at + ESCAPE_SIZE, close));
        if (code < 0 && limits.allows_lone_surrogates)
            replace(r, at, 1, JSON_BAD_ESCAPE);
        else if (code < 0)
            stop_at(r, at, "a string holds half a character (a lone surrogate)");
        if (code < 0) continue;
        if (is_surrogate(code & 0xffff)) {
            char bytes[5] = "";
            utf8_encode(code, bytes);
            replace(r, at, 2 * (size_t)ESCAPE_SIZE, bytes);
        }
        at += ESCAPE_SIZE;
    }
}

/* `start` is after a string's opening quote. Returns the position after its closing quote. */
static const char *scan_string(rewriter *r, const char *start)
{
    bool has_unicode_escape = false;
    for (const char *at = start; at < r->end; at++) {
        if (*at == '\\' && at + 1 < r->end) {
            has_unicode_escape |= *++at == 'u';
        } else if (*at == '"') {
            if (has_unicode_escape) rewrite_escapes(r, start, at);
            return at + 1;
        } else if ((unsigned char)*at < ' ') {
            return stop_at(r, at, "a string lacks its closing quote, or holds a control character");
        }
    }
    return stop_at(r, r->end, "a string lacks its closing quote");
}

/* Appends ".0" to an integer that does not fit int64. `start` is at the number's first digit.
 * Returns the position after the number. */
static const char *scan_number(rewriter *r, const char *start)
{
    const bool is_negative = start > r->out->input.bytes && start[-1] == '-';
    const char *largest = is_negative ? "9223372036854775808" : "9223372036854775807", *at = start;
    bool is_integer = true;
    for (; at < r->end && (isdigit((unsigned char)*at) || (*at && strchr(".eE+-", *at))); at++) {
        is_integer &= isdigit((unsigned char)*at) != 0;
        if (*at == '.' && (at + 1 == r->end || !isdigit((unsigned char)at[1])))
            return stop_at(r, at, "a number needs a digit after its decimal point");
    }
    const size_t digits = (size_t)(at - start), max_digits = strlen(largest);
    if (is_integer &&
        (digits > max_digits || (digits == max_digits && memcmp(start, largest, digits) > 0)))
        replace(r, at, 0, ".0");
    return at;
}

/* Names the mistake that starts at `at`, outside of strings, or returns NULL. json-c accepts some
 * of these, and calls the others only an "unexpected character". */
static const char *mistake_at(const rewriter *r, const char *at)
{
    switch (*at) {
    case '\0': return "unexpected zero byte";
    case '\'': return "strings need double quotes";
    case '`': return "JSON does not allow a Markdown code fence";
    case '#':
    case '/': return "JSON does not allow comments";
    case ',': {
        const char next = next_token(r, at + 1);
        return next == ']' || next == '}' ? "JSON does not allow a trailing comma" : NULL;
    }
    default: break;
    }
    if (!(*at & 0x80)) return NULL;
    enum { NO_BREAK = 0xa0, LEFT_CURLY_QUOTE = 0x201c, RIGHT_CURLY_QUOTE = 0x201d };
    const int32_t code = utf8_at(at);
    if (code == LEFT_CURLY_QUOTE || code == RIGHT_CURLY_QUOTE)
        return "strings need straight double quotes, not curly ones";
    return code == NO_BREAK ? "unexpected no-break space (U+00A0)" : "unexpected character";
}

void json_prepare(json_prepared *p, text_span input, json_limits limits)
{
    *p = (json_prepared){.input = input, .limits = limits, .values = 1};
    const size_t valid = utf8_valid_size(input.bytes, input.size);
    rewriter r = {p, input.bytes, input.bytes + valid};
    buffer_reserve(&p->text, valid + 1);
    const char *at = input.bytes;
    for (int depth = 0;
         at < r.end && !p->problem && depth <= limits.depth && p->values <= limits.values;) {
        const char *mistake = mistake_at(&r, at), c = *at++;
        const bool opens = c == '[' || c == '{';
        p->values += opens || c == ',';
        p->objects += c == '{';
        p->members += c == ':';
        depth += opens - (depth > 0 && (c == ']' || c == '}'));
        if (depth > p->max_depth) p->max_depth = depth;
        if (c == '"') at = scan_string(&r, at);
        if (c >= '0' && c <= '9') at = scan_number(&r, at - 1);
        if (mistake) at = stop_at(&r, at - 1, mistake);
    }
    if (!p->problem) copy_up_to(&r, at);
    if (valid < input.size && r.copied == r.end) p->problem = "the text is not UTF-8";
    buffer_add(&p->text, "", 1);
}

void json_prepared_free(json_prepared *p)
{
    buffer_free(&p->text);
    buffer_free(&p->edits);
}

size_t json_input_offset(const json_prepared *p, size_t offset)
{
    const edit *edits = (const void *)p->edits.bytes;
    edit last = {0};
    for (size_t i = 0; i < p->edits.size / sizeof *edits && edits[i].in_text <= offset; i++)
        last = edits[i];
    const size_t in_input = last.in_input + offset - last.in_text;
    return in_input < p->input.size ? in_input : p->input.size;
}
