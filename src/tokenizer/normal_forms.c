/* Normal forms, lower case and stripped accents, through utf8proc. */
#include "tokenizer/normal_forms.h"

#include "base/integer.h"

#include <stdlib.h>
#include <utf8proc.h>

/* What the library's normal forms leave alone and utf8proc's would not: marks and compatibility
 * characters that came after Unicode 9, and U+11A7, which utf8proc before 2.10 drops after a
 * syllable. */
static const code_range left_alone[] = {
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

/* Capitals of Unicode 16 and 17, and the small letter of the first in each range. */
typedef struct {
    int32_t first, last, lower;
} capital_range;
static const capital_range recent_capitals[] = {
    {0x1c89, 0x1c89, 0x1c8a},   {0xa7cb, 0xa7cb, 0x264},  {0xa7cc, 0xa7cc, 0xa7cd},
    {0xa7ce, 0xa7ce, 0xa7cf},   {0xa7d2, 0xa7d2, 0xa7d3}, {0xa7d4, 0xa7d4, 0xa7d5},
    {0xa7da, 0xa7da, 0xa7db},   {0xa7dc, 0xa7dc, 0x19b},  {0x10d50, 0x10d65, 0x10d70},
    {0x16ea0, 0x16eb8, 0x16ebb}};

enum { DOTTED_CAPITAL_I = 0x130, LONGEST_DECOMPOSITION = 18 };

static bool is_left_alone(int32_t code)
{
    return code >= left_alone[0].first &&
           find_range(left_alone, COUNT_OF(left_alone), sizeof *left_alone, code);
}

static bool is_mark(int32_t code)
{
    if (code == 0x1cf2 || code == 0x1cf3) return true; /* letters only since Unicode 12 */
    return code >= 0x300 && utf8proc_category_string(code)[0] == 'M' && !is_left_alone(code);
}

static int32_t to_lower(int32_t code)
{
    if (code < 0x80) return code >= 'A' && code <= 'Z' ? code + 'a' - 'A' : code;
    const capital_range *row =
        find_range(recent_capitals, COUNT_OF(recent_capitals), sizeof *recent_capitals, code);
    return row ? row->lower + code - row->first : utf8proc_tolower(code);
}

static size_t decompose(int32_t code, normal_form form, int32_t out[LONGEST_DECOMPOSITION])
{
    const bool compatible = form == FORM_NFKC || form == FORM_NFKD;
    return (size_t)utf8proc_decompose_char(code, out, LONGEST_DECOMPOSITION,
                                           UTF8PROC_DECOMPOSE | (compatible ? UTF8PROC_COMPAT : 0),
                                           NULL);
}

static int combining_class(int32_t code)
{
    return utf8proc_get_property(code)->combining_class;
}

/* Stable, and linear where utf8proc's own sort is quadratic. */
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

/* Orders and composes decomposed characters, and moves them to `out`. */
static void flush(byte_buffer *out, byte_buffer *pending, normal_form form)
{
    int32_t *codes = (int32_t *)pending->bytes;
    size_t count = pending->size / sizeof *codes;
    pending->size = 0;
    for (size_t start = 0, end; start < count; start = end + 1) {
        bool ordered = true;
        int before = 0, now;
        for (end = start; end < count && (now = combining_class(codes[end])); end++, before = now)
            ordered &= before <= now;
        if (!ordered && !sort_marks(codes + start, end - start)) out->failed = true;
    }
    if (count > 1 && (form == FORM_NFC || form == FORM_NFKC))
        count = (size_t)utf8proc_normalize_utf32(codes, (utf8proc_ssize_t)count,
                                                 UTF8PROC_COMPOSE | UTF8PROC_STABLE);
    for (size_t i = 0; i < count; i++) utf8_add(out, codes[i]);
}

static void add_normalised(byte_buffer *out, const char *at, const char *end, normal_form form)
{
    byte_buffer pending = {0};
    while (at < end) {
        const char *start = at;
        while (at < end && !(*at & 0x80) && (at + 1 == end || !(at[1] & 0x80))) at++;
        if (at == start) {
            int32_t codes[LONGEST_DECOMPOSITION];
            const int32_t code = utf8_next(&at);
            if (!is_left_alone(code)) {
                buffer_add(&pending, codes, decompose(code, form, codes) * sizeof *codes);
                continue;
            }
        }
        flush(out, &pending, form);
        buffer_add(out, start, (size_t)(at - start));
    }
    flush(out, &pending, form);
    out->failed |= pending.failed;
    buffer_free(&pending);
}

void add_in_form(byte_buffer *out, const char *text, size_t size, normal_form form)
{
    const char *end = text + size;
    if (form != FORM_LOWERCASE && form != FORM_UNACCENTED) {
        add_normalised(out, text, end, form);
        return;
    }
    while (text < end) {
        const int32_t code = utf8_next(&text);
        if (form == FORM_LOWERCASE) utf8_add(out, to_lower(code));
        if (form == FORM_LOWERCASE && code == DOTTED_CAPITAL_I) utf8_add(out, 0x307);
        if (form == FORM_UNACCENTED && !is_mark(code)) utf8_add(out, code);
    }
}

/* Its form does not depend on what comes before it, as that of a mark or a Hangul vowel does. */
static bool starts_afresh(int32_t code, normal_form form)
{
    int32_t codes[LONGEST_DECOMPOSITION];
    decompose(code, form, codes);
    return utf8proc_category_string(codes[0])[0] != 'M' && (codes[0] < 0x1160 || codes[0] > 0x11ff);
}

/* The last character of a character's form, or -1 without memory. */
static int32_t last_in_form(int32_t code, normal_form form)
{
    char bytes[4];
    byte_buffer text = {0};
    add_in_form(&text, bytes, utf8_encode(code, bytes), form);
    const int32_t last = text.failed || !text.size ? -1 : utf8_before(text.bytes + text.size);
    buffer_free(&text);
    return last;
}

/* It is itself in every form, and composes with nothing on either side. */
static bool is_inert(int32_t code)
{
    return code < '<' || code == '?' || code == 0x2581 || code == 0x3001 || code == 0x3002 ||
           (code >= 0x4e00 && code < 0xa000);
}

bool form_keeps_apart(normal_form form, int32_t *a, int32_t *b)
{
    if (form == FORM_UNACCENTED) return !is_mark(*a) && !is_mark(*b);
    if (form == FORM_LOWERCASE)
        *b = to_lower(*b);
    else if (!starts_afresh(*a, form) || !is_inert(*b))
        return false;
    *a = last_in_form(*a, form);
    return *a >= 0;
}
