/* Implements the Unicode normalization forms, Lowercase and StripAccents with utf8proc. */
#include "tokenizer/unicode_normalizers.h"

#include "base/integer.h"

#include <stdlib.h>
#include <utf8proc.h>

/* The tokenizers library does not normalize these characters, but utf8proc would. They are the
 * marks and compatibility characters that were added after Unicode 9, and U+11A7, which utf8proc
 * before 2.10 drops after a Hangul syllable. */
static const code_range unnormalized_ranges[] = {
    {0x7fd, 0x7fd},     {0x897, 0x8d3},     {0x9fe, 0x9fe},     {0xafa, 0xaff},
    {0xb55, 0xb55},     {0xc04, 0xc3c},     {0xcf3, 0xd00},     {0xd3b, 0xd3c},
    {0xd81, 0xd81},     {0xeba, 0xeba},     {0xece, 0xece},     {0x11a7, 0x11a7},
    {0x1715, 0x1715},   {0x180f, 0x180f},   {0x1abf, 0x1ace},   {0x1cf7, 0x1cf7},
    {0x1df6, 0x1dfa},   {0x32ff, 0x32ff},   {0xa7f1, 0xa7f4},   {0xa82c, 0xa82c},
    {0xa8ff, 0xa8ff},   {0xab69, 0xab69},   {0x105c9, 0x107ba}, {0x10d24, 0x10f85},
    {0x11070, 0x11074}, {0x110c2, 0x110c2}, {0x11145, 0x11146}, {0x111c9, 0x111c9},
    {0x111ce, 0x111cf}, {0x11241, 0x11241}, {0x1133b, 0x1133b}, {0x11383, 0x113e2},
    {0x1145e, 0x1145e}, {0x1182c, 0x11a99}, {0x11d31, 0x11f5a}, {0x13440, 0x13455},
    {0x1611e, 0x1612f}, {0x16d67, 0x16f4f}, {0x16f7f, 0x16f87}, {0x16fe4, 0x16ff1},
    {0x1ccd6, 0x1cf46}, {0x1e030, 0x1e5ef}, {0x1f16c, 0x1f16c}, {0x1fbf0, 0x1fbf9}};

/* A range of uppercase letters from Unicode 16 or 17. `lower` is the lowercase form of `first`. */
typedef struct {
    int32_t first, last, lower;
} uppercase_range;
static const uppercase_range recent_uppercase[] = {
    {0x1c89, 0x1c89, 0x1c8a},   {0xa7cb, 0xa7cb, 0x264},  {0xa7cc, 0xa7cc, 0xa7cd},
    {0xa7ce, 0xa7ce, 0xa7cf},   {0xa7d2, 0xa7d2, 0xa7d3}, {0xa7d4, 0xa7d4, 0xa7d5},
    {0xa7da, 0xa7da, 0xa7db},   {0xa7dc, 0xa7dc, 0x19b},  {0x10d50, 0x10d65, 0x10d70},
    {0x16ea0, 0x16eb8, 0x16ebb}};

enum { DOTTED_CAPITAL_I = 0x130, MAX_DECOMPOSITION = 18 };

static bool is_unnormalized(int32_t code)
{
    return code >= unnormalized_ranges[0].first &&
           find_range(unnormalized_ranges, COUNT_OF(unnormalized_ranges),
                      sizeof *unnormalized_ranges, code);
}

static bool is_mark(int32_t code)
{
    if (code == 0x1cf2 || code == 0x1cf3) return true; /* These two were marks before Unicode 12. */
    return code >= 0x300 && utf8proc_category_string(code)[0] == 'M' && !is_unnormalized(code);
}

static int32_t to_lower(int32_t code)
{
    if (code < 0x80) return code >= 'A' && code <= 'Z' ? code + 'a' - 'A' : code;
    const uppercase_range *row =
        find_range(recent_uppercase, COUNT_OF(recent_uppercase), sizeof *recent_uppercase, code);
    return row ? row->lower + code - row->first : utf8proc_tolower(code);
}

static size_t decompose(int32_t code, unicode_normalizer normalizer, int32_t out[MAX_DECOMPOSITION])
{
    const bool is_compatibility = normalizer == NORMALIZER_NFKC || normalizer == NORMALIZER_NFKD;
    return (size_t)utf8proc_decompose_char(
        code, out, MAX_DECOMPOSITION, UTF8PROC_DECOMPOSE | (is_compatibility ? UTF8PROC_COMPAT : 0),
        NULL);
}

static int combining_class(int32_t code)
{
    return utf8proc_get_property(code)->combining_class;
}

/* Sorts marks by combining class. This counting sort is stable and takes linear time, whereas
 * utf8proc's own sort is quadratic. */
static bool sort_marks(int32_t *marks, size_t count)
{
    enum { CLASSES = 256 };
    size_t starts[CLASSES + 1] = {0};
    int32_t *sorted = malloc(count * sizeof *sorted);
    if (!sorted) return false;
    for (size_t i = 0; i < count; i++) starts[combining_class(marks[i]) + 1]++;
    for (int i = 1; i < CLASSES; i++) starts[i] += starts[i - 1];
    for (size_t i = 0; i < count; i++) sorted[starts[combining_class(marks[i])]++] = marks[i];
    memcpy(marks, sorted, count * sizeof *sorted);
    free(sorted);
    return true;
}

/* Puts the decomposed characters of `pending` in canonical order, composes them for NFC and NFKC,
 * and moves them to `out`. */
static void flush_decomposed(byte_buffer *out, byte_buffer *pending, unicode_normalizer normalizer)
{
    int32_t *codes = (int32_t *)pending->bytes;
    size_t count = pending->size / sizeof *codes;
    pending->size = 0;
    for (size_t start = 0, end; start < count; start = end + 1) {
        bool ordered = true;
        int previous = 0, current;
        for (end = start; end < count && (current = combining_class(codes[end]));
             end++, previous = current)
            ordered &= previous <= current;
        if (!ordered && !sort_marks(codes + start, end - start)) out->failed = true;
    }
    if (count > 1 && (normalizer == NORMALIZER_NFC || normalizer == NORMALIZER_NFKC))
        count = (size_t)utf8proc_normalize_utf32(codes, (utf8proc_ssize_t)count,
                                                 UTF8PROC_COMPOSE | UTF8PROC_STABLE);
    for (size_t i = 0; i < count; i++) utf8_add(out, codes[i]);
}

static void add_normal_form(byte_buffer *out, const char *at, const char *end,
                            unicode_normalizer normalizer)
{
    byte_buffer pending = {0};
    while (at < end) {
        const char *start = at;
        while (at < end && !(*at & 0x80) && (at + 1 == end || !(at[1] & 0x80))) at++;
        if (at == start) {
            int32_t codes[MAX_DECOMPOSITION];
            const int32_t code = utf8_next(&at);
            if (!is_unnormalized(code)) {
                buffer_add(&pending, codes, decompose(code, normalizer, codes) * sizeof *codes);
                continue;
            }
        }
        flush_decomposed(out, &pending, normalizer);
        buffer_add(out, start, (size_t)(at - start));
    }
    flush_decomposed(out, &pending, normalizer);
    out->failed |= pending.failed;
    buffer_free(&pending);
}

void unicode_normalize(byte_buffer *out, const char *text, size_t size,
                       unicode_normalizer normalizer)
{
    const char *end = text + size;
    if (normalizer != NORMALIZER_LOWERCASE && normalizer != NORMALIZER_STRIP_ACCENTS) {
        add_normal_form(out, text, end, normalizer);
        return;
    }
    while (text < end) {
        const int32_t code = utf8_next(&text);
        if (normalizer == NORMALIZER_LOWERCASE) utf8_add(out, to_lower(code));
        if (normalizer == NORMALIZER_LOWERCASE && code == DOTTED_CAPITAL_I) utf8_add(out, 0x307);
        if (normalizer == NORMALIZER_STRIP_ACCENTS && !is_mark(code)) utf8_add(out, code);
    }
}

/* Whether a character normalizes the same way after any other character. Marks and Hangul vowels do
 * not. */
static bool is_independent_of_previous(int32_t code, unicode_normalizer normalizer)
{
    int32_t codes[MAX_DECOMPOSITION];
    decompose(code, normalizer, codes);
    return utf8proc_category_string(codes[0])[0] != 'M' && (codes[0] < 0x1160 || codes[0] > 0x11ff);
}

/* Returns the last character of the normalized form of `code`, or -1 if allocation fails. */
static int32_t last_normalized_character(int32_t code, unicode_normalizer normalizer)
{
    char bytes[4];
    byte_buffer text = {0};
    unicode_normalize(&text, bytes, utf8_encode(code, bytes), normalizer);
    const int32_t last = text.failed || !text.size ? -1 : utf8_before(text.bytes + text.size);
    buffer_free(&text);
    return last;
}

/* Whether a character is known to be unchanged in every normalization form, and to compose with no
 * character on either side. */
static bool is_normalization_inert(int32_t code)
{
    return code < '<' || code == '?' || code == 0x2581 || code == 0x3001 || code == 0x3002 ||
           (code >= 0x4e00 && code < 0xa000);
}

bool unicode_normalizer_allows_boundary(unicode_normalizer normalizer, int32_t *a, int32_t *b)
{
    if (normalizer == NORMALIZER_STRIP_ACCENTS) return !is_mark(*a) && !is_mark(*b);
    if (normalizer == NORMALIZER_LOWERCASE)
        *b = to_lower(*b);
    else if (!is_independent_of_previous(*a, normalizer) || !is_normalization_inert(*b))
        return false;
    *a = last_normalized_character(*a, normalizer);
    return *a >= 0;
}
