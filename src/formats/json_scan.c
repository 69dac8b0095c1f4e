/* Stepping through JSON where it lies. */
#include "formats/json_scan.h"

#include "base/integer.h"
#include "formats/utf8.h"

#include <ctype.h>
#include <math.h>

static const char escapes[] = "\"\\/bfnrt", escaped[] = "\"\\/\b\f\n\r\t";

static bool skip_digits(json_scanner *s)
{
    const char *start = s->at;
    while (scan_is_at_digit(s)) s->at++;
    return s->at > start;
}

static bool skip_number(json_scanner *s)
{
    scan_word(s, "-");
    if (scan_word(s, "Infinity")) return true;
    if (!skip_digits(s)) return scan_fail(s, "a value");
    if (scan_word(s, ".") && !skip_digits(s)) return scan_fail(s, "a digit");
    if (!scan_word(s, "e") && !scan_word(s, "E")) return true;
    if (!scan_word(s, "+")) scan_word(s, "-");
    return skip_digits(s) || scan_fail(s, "a digit");
}

static bool skip_escape(json_scanner *s)
{
    if (s->at < s->end && *s->at && strchr(escapes, *s->at)) return ++s->at;
    if (!scan_word(s, "u")) return scan_fail(s, "an escape such as \\\\, \\n or \\u00e9");
    for (int i = 0; i < 4; i++, s->at++) {
        if (s->at == s->end || !isxdigit((unsigned char)*s->at))
            return scan_fail(s, "four hexadecimal digits");
    }
    return true;
}

bool scan_string(json_scanner *s, text_span *written)
{
    const char *start = s->at;
    for (;;) {
        const char *at = s->at;
        while (at < s->end && *at != '"' && *at != '\\' && (unsigned char)*at >= ' ') at++;
        s->at = at;
        *written = (text_span){start, (size_t)(at - start)};
        if (scan_word(s, "\"")) return true;
        if (at == s->end) return scan_fail(s, "a closing quote");
        if (!scan_word(s, "\\"))
            return scan_fail(s, "an escape such as \\t for this control character");
        if (!skip_escape(s)) return false;
    }
}

static bool skip_value(json_scanner *s, int depth);

/* `read` may be NULL. */
static bool take_members(json_scanner *s, int depth, member_reader *read, void *user)
{
    if (scan_mark(s, "}")) return true;
    do {
        if (!scan_mark(s, "\"")) return scan_fail(s, "a key in double quotes");
        text_span key;
        if (!scan_string(s, &key)) return false;
        if (!scan_mark(s, ":")) return scan_fail(s, "a colon");
        scan_spaces(s);
        if (!(read ? read(user, s, key) : skip_value(s, depth + 1))) return false;
    } while (scan_mark(s, ","));
    return scan_word(s, "}") || scan_fail(s, "a comma or }");
}

static bool skip_items(json_scanner *s, int depth)
{
    if (scan_mark(s, "]")) return true;
    do {
        if (!skip_value(s, depth + 1)) return false;
    } while (scan_mark(s, ","));
    return scan_word(s, "]") || scan_fail(s, "a comma or ]");
}

static bool skip_value(json_scanner *s, int depth)
{
    if (!scan_allows_depth(s, depth)) return false;
    if (scan_mark(s, "\"")) return scan_string(s, &(text_span){0});
    if (scan_word(s, "{")) return take_members(s, depth, NULL, NULL);
    if (scan_word(s, "[")) return skip_items(s, depth);
    return scan_word(s, "true") || scan_word(s, "false") || scan_word(s, "null") ||
           scan_word(s, "NaN") || skip_number(s);
}

bool scan_value(json_scanner *s)
{
    return skip_value(s, 1);
}

bool scan_members(json_scanner *s, member_reader *read, void *user)
{
    return take_members(s, 0, read, user);
}

bool scan_line(json_scanner *s, member_reader *read, void *user)
{
    if (!scan_mark(s, "{")) return scan_fail(s, "an object");
    if (!take_members(s, 0, read, user)) return false;
    scan_spaces(s);
    return s->at == s->end || scan_fail(s, "the end of the line");
}

static int32_t read_unit(const char **at)
{
    int32_t unit = 0;
    for (int i = 0; i < 4; i++, ++*at) unit = unit << 4 | ((**at & 15) + (**at > '9' ? 9 : 0));
    return unit;
}

int32_t unescape_json(char *to, size_t *size, text_span written)
{
    const char *at = written.bytes, *end = at + written.size;
    for (*size = 0;;) {
        const char *escape = memchr(at, '\\', (size_t)(end - at));
        const size_t plain = (size_t)((escape ? escape : end) - at);
        memmove(to + *size, at, plain);
        *size += plain;
        if (!escape) return 0;
        at = escape + 2;
        const int32_t unit =
            escape[1] == 'u' ? read_unit(&at) : escaped[strchr(escapes, escape[1]) - escapes];
        int32_t code = is_surrogate(unit) ? -1 : unit;
        if (code < 0 && at[0] == '\\' && at[1] == 'u') {
            at += 2;
            code = surrogates_join(unit, read_unit(&at));
        }
        if (code < 0) return unit;
        *size += utf8_encode(code, to + *size);
    }
}

/* Of a number that has been checked. */
static double value_of(json_scanner s)
{
    const double sign = scan_word(&s, "-") ? -1 : 1;
    if (!scan_is_at_digit(&s)) return scan_word(&s, "true") ? 1 : NAN;
    int64_t digits = 0, power = 0, exponent = 0;
    for (bool whole = true;; s.at++) {
        whole &= !scan_word(&s, ".");
        if (!scan_is_at_digit(&s)) break;
        const bool fits = digits < INT64_MAX / 100;
        if (fits) digits = digits * 10 + (*s.at - '0');
        power += whole - fits;
    }
    const bool negative = memchr(s.at, '-', (size_t)(s.end - s.at));
    for (; s.at < s.end; s.at++) {
        if (scan_is_at_digit(&s)) exponent = min_i64(exponent * 10 + (*s.at - '0'), INT32_MAX);
    }
    power = clamp_i64(power + (negative ? -exponent : exponent), -400, 400);
    double scale = 1;
    for (int64_t i = max_i64(power, -power); i > 0; i--) scale *= 10;
    return sign * (power < 0 || digits == 0 ? (double)digits / scale : (double)digits * scale);
}

bool scan_number(json_scanner *s, double *number)
{
    scan_spaces(s);
    const char *start = s->at;
    if (!scan_value(s)) return false;
    *number = value_of((json_scanner){start, s->at});
    return true;
}
