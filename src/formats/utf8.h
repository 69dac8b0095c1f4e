/* Iterates over, encodes and validates UTF-8. */
#pragma once

#include "base/buffer.h"

#define REPLACEMENT_CHARACTER "\xef\xbf\xbd"
#define NO_BREAK_SPACE "\xc2\xa0"
#define BYTE_ORDER_MARK "\xef\xbb\xbf"

/* Returns whether a byte is a continuation byte, which cannot start a character. */
static inline bool utf8_continues(char byte)
{
    return (byte & 0xc0) == 0x80;
}

/* utf8_next and utf8_previous return a code point and move `*at` over it. The text must be valid
 * UTF-8. */
static inline int32_t utf8_next(const char **at)
{
    const unsigned char lead = (unsigned char)*(*at)++;
    if (lead < 0x80) return lead;
    int more = 1 + (lead >= 0xe0) + (lead >= 0xf0);
    int32_t code = lead & (0x3f >> more);
    while (more--) code = code << 6 | (*(*at)++ & 0x3f);
    return code;
}

static inline int32_t utf8_previous(const char **at)
{
    do --*at;
    while (utf8_continues(**at));
    const char *start = *at;
    return utf8_next(&start);
}

/* utf8_at and utf8_before return the code point that starts or ends at `at`. */
static inline int32_t utf8_at(const char *at)
{
    return utf8_next(&at);
}

static inline int32_t utf8_before(const char *at)
{
    return utf8_previous(&at);
}

/* Encodes a code point in up to four bytes, and returns how many it wrote. */
size_t utf8_encode(int32_t code, char *bytes);
void utf8_add(byte_buffer *out, int32_t code);

/* Returns the length of the longest prefix that is valid UTF-8. */
size_t utf8_valid_size(const char *text, size_t size);

/* Appends any bytes, replacing invalid sequences with U+FFFD as Rust's from_utf8_lossy does. */
void utf8_add_lossy(byte_buffer *out, const char *bytes, size_t size);

static inline bool is_surrogate(int32_t unit)
{
    return unit >= 0xd800 && unit < 0xe000;
}

/* Returns the code point that two UTF-16 surrogates encode, or -1 if they are not a valid pair. */
static inline int32_t surrogates_join(int32_t high, int32_t low)
{
    if (high >> 10 != 0x36 || low >> 10 != 0x37) return -1;
    return 0x10000 + ((high & 0x3ff) << 10 | (low & 0x3ff));
}
