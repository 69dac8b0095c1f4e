/* Stepping through one line of JSON where it lies. */
#include "formats/json_scan.h"

#include "base/integer.h"

#include <ctype.h>
#include <math.h>

enum { DEEPEST = 200 };

static bool fail(json_scanner *s, const char *expected)
{
    s->expected = expected;
    return false;
}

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
    if (!skip_digits(s)) return fail(s, "a value");
    if (scan_word(s, ".") && !skip_digits(s)) return fail(s, "a digit");
    if (!scan_word(s, "e") && !scan_word(s, "E")) return true;
    if (!scan_word(s, "+")) scan_word(s, "-");
    return skip_digits(s) || fail(s, "a digit");
}

static bool skip_escape(json_scanner *s)
{
    if (s->at < s->end && *s->at && strchr("\"\\/bfnrt", *s->at)) return ++s->at;
    if (!scan_word(s, "u")) return fail(s, "an escape such as \\\\, \\n or \\u00e9");
    for (int i = 0; i < 4; i++, s->at++) {
        if (s->at == s->end || !isxdigit((unsigned char)*s->at))
            return fail(s, "four hexadecimal digits");
    }
    return true;
}

/* After its opening quote. */
static bool skip_string(json_scanner *s)
{
    for (;;) {
        const char *at = s->at;
        while (at < s->end && *at != '"' && *at != '\\' && (unsigned char)*at >= ' ') at++;
        s->at = at;
        if (scan_word(s, "\"")) return true;
        if (at == s->end) return fail(s, "a closing quote");
        if (!scan_word(s, "\\")) return fail(s, "an escape such as \\t for this control character");
        if (!skip_escape(s)) return false;
    }
}

static bool skip_value(json_scanner *s, int depth);

/* `read` may be NULL. */
static bool take_members(json_scanner *s, int depth, member_reader *read, void *user)
{
    if (scan_mark(s, "}")) return true;
    do {
        if (!scan_mark(s, "\"")) return fail(s, "a key in double quotes");
        const char *name = s->at;
        if (!skip_string(s)) return false;
        const text_span key = {name, (size_t)(s->at - name) - 1};
        if (!scan_mark(s, ":")) return fail(s, "a colon");
        scan_spaces(s);
        if (!(read ? read(user, s, key) : skip_value(s, depth + 1))) return false;
    } while (scan_mark(s, ","));
    return scan_word(s, "}") || fail(s, "a comma or }");
}

static bool skip_items(json_scanner *s, int depth)
{
    if (scan_mark(s, "]")) return true;
    do {
        if (!skip_value(s, depth + 1)) return false;
    } while (scan_mark(s, ","));
    return scan_word(s, "]") || fail(s, "a comma or ]");
}

static bool skip_value(json_scanner *s, int depth)
{
    if (depth > DEEPEST) return fail(s, "less nesting");
    if (scan_mark(s, "\"")) return skip_string(s);
    if (scan_word(s, "{")) return take_members(s, depth, NULL, NULL);
    if (scan_word(s, "[")) return skip_items(s, depth);
    return scan_word(s, "true") || scan_word(s, "false") || scan_word(s, "null") ||
           scan_word(s, "NaN") || skip_number(s);
}

bool scan_value(json_scanner *s)
{
    return skip_value(s, 1);
}

bool scan_line(json_scanner *s, member_reader *read, void *user)
{
    if (!scan_mark(s, "{")) return fail(s, "an object");
    if (!take_members(s, 0, read, user)) return false;
    scan_spaces(s);
    return s->at == s->end || fail(s, "the end of the line");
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
