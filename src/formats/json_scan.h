/* Stepping through JSON where it lies. Values that are not wanted are checked and
 * passed over, never converted. So they may hold what Python writes and Jansson refuses: NaN, huge
 * numbers, half characters. */
#pragma once

#include "base/span.h"

#include <stdint.h>

typedef struct {
    const char *at, *end;
    const char *expected; /* what should have come at `at`, once something else did */
} json_scanner;

static inline bool scan_fail(json_scanner *s, const char *expected)
{
    s->expected = expected;
    return false;
}

static inline bool scan_allows_depth(json_scanner *s, int depth)
{
    return depth <= 200 || scan_fail(s, "less nesting than the limit of 200 levels");
}

static inline void scan_spaces(json_scanner *s)
{
    while (s->at < s->end && (*s->at == ' ' || *s->at == '\t' || *s->at == '\n' || *s->at == '\r'))
        s->at++;
}

/* These two step over what is given, if it comes next. A mark may have spaces before it. */
static inline bool scan_word(json_scanner *s, const char *word)
{
    const size_t length = strlen(word);
    if ((size_t)(s->end - s->at) < length || memcmp(s->at, word, length) != 0) return false;
    s->at += length;
    return true;
}

static inline bool scan_mark(json_scanner *s, const char *mark)
{
    scan_spaces(s);
    return scan_word(s, mark);
}

static inline bool scan_is_at_digit(const json_scanner *s)
{
    return s->at < s->end && *s->at >= '0' && *s->at <= '9';
}

/* Has to step over the value of a key, which is given as written, without its quotes. */
typedef bool member_reader(void *user, json_scanner *s, text_span key);

/* Each returns false if the JSON is not valid. The first takes an object that ends the line. */
bool scan_line(json_scanner *s, member_reader *read, void *user);
bool scan_value(json_scanner *s);

/* These two go on after an opening brace, and an opening quote. */
bool scan_members(json_scanner *s, member_reader *read, void *user);
bool scan_string(json_scanner *s, text_span *written);

/* Writes what a string that has been scanned stands for, which is no longer, and may go where that
 * lies. Returns 0, or half a character that it came to. */
int32_t unescape_json(char *to, size_t *size, text_span written);

/* Steps over any value, and gives a number to 15 digits or so, whatever the locale. True is 1, and
 * all else NaN. */
bool scan_number(json_scanner *s, double *number);
