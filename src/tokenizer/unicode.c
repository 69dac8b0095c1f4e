/* Looks up general categories as of Unicode 16, using libraries that implement Unicode 14 or
 * later. */
#include "tokenizer/unicode.h"

#include "base/integer.h"

#include <stdlib.h>
#include <utf8proc.h>

typedef struct {
    int32_t first, last;
    char category[3];
} recent_range;

/* These are the characters that Unicode 15 and 16 assigned, and U+1171E, which they moved from Mn
 * to Mc. */
static const recent_range recent_ranges[] = {
    {0x897, 0x897, "Mn"},     {0xcf3, 0xcf3, "Mc"},     {0xece, 0xece, "Mn"},
    {0x1b4e, 0x1b4f, "Po"},   {0x1b7f, 0x1b7f, "Po"},   {0x1c89, 0x1c89, "Lu"},
    {0x1c8a, 0x1c8a, "Ll"},   {0x2427, 0x2429, "So"},   {0x2ffc, 0x2fff, "So"},
    {0x31e4, 0x31e5, "So"},   {0x31ef, 0x31ef, "So"},   {0xa7cb, 0xa7cc, "Lu"},
    {0xa7cd, 0xa7cd, "Ll"},   {0xa7da, 0xa7da, "Lu"},   {0xa7db, 0xa7db, "Ll"},
    {0xa7dc, 0xa7dc, "Lu"},   {0x105c0, 0x105f3, "Lo"}, {0x10d40, 0x10d49, "Nd"},
    {0x10d4a, 0x10d4d, "Lo"}, {0x10d4e, 0x10d4e, "Lm"}, {0x10d4f, 0x10d4f, "Lo"},
    {0x10d50, 0x10d65, "Lu"}, {0x10d69, 0x10d6d, "Mn"}, {0x10d6e, 0x10d6e, "Pd"},
    {0x10d6f, 0x10d6f, "Lm"}, {0x10d70, 0x10d85, "Ll"}, {0x10d8e, 0x10d8f, "Sm"},
    {0x10ec2, 0x10ec4, "Lo"}, {0x10efc, 0x10eff, "Mn"}, {0x1123f, 0x11240, "Lo"},
    {0x11241, 0x11241, "Mn"}, {0x11380, 0x11389, "Lo"}, {0x1138b, 0x1138b, "Lo"},
    {0x1138e, 0x1138e, "Lo"}, {0x11390, 0x113b5, "Lo"}, {0x113b7, 0x113b7, "Lo"},
    {0x113b8, 0x113ba, "Mc"}, {0x113bb, 0x113c0, "Mn"}, {0x113c2, 0x113c2, "Mc"},
    {0x113c5, 0x113c5, "Mc"}, {0x113c7, 0x113ca, "Mc"}, {0x113cc, 0x113cd, "Mc"},
    {0x113ce, 0x113ce, "Mn"}, {0x113cf, 0x113cf, "Mc"}, {0x113d0, 0x113d0, "Mn"},
    {0x113d1, 0x113d1, "Lo"}, {0x113d2, 0x113d2, "Mn"}, {0x113d3, 0x113d3, "Lo"},
    {0x113d4, 0x113d5, "Po"}, {0x113d7, 0x113d8, "Po"}, {0x113e1, 0x113e2, "Mn"},
    {0x116d0, 0x116e3, "Nd"}, {0x1171e, 0x1171e, "Mc"}, {0x11b00, 0x11b09, "Po"},
    {0x11bc0, 0x11be0, "Lo"}, {0x11be1, 0x11be1, "Po"}, {0x11bf0, 0x11bf9, "Nd"},
    {0x11f00, 0x11f01, "Mn"}, {0x11f02, 0x11f02, "Lo"}, {0x11f03, 0x11f03, "Mc"},
    {0x11f04, 0x11f10, "Lo"}, {0x11f12, 0x11f33, "Lo"}, {0x11f34, 0x11f35, "Mc"},
    {0x11f36, 0x11f3a, "Mn"}, {0x11f3e, 0x11f3f, "Mc"}, {0x11f40, 0x11f40, "Mn"},
    {0x11f41, 0x11f41, "Mc"}, {0x11f42, 0x11f42, "Mn"}, {0x11f43, 0x11f4f, "Po"},
    {0x11f50, 0x11f59, "Nd"}, {0x11f5a, 0x11f5a, "Mn"}, {0x1342f, 0x1342f, "Lo"},
    {0x13439, 0x1343f, "Cf"}, {0x13440, 0x13440, "Mn"}, {0x13441, 0x13446, "Lo"},
    {0x13447, 0x13455, "Mn"}, {0x13460, 0x143fa, "Lo"}, {0x16100, 0x1611d, "Lo"},
    {0x1611e, 0x16129, "Mn"}, {0x1612a, 0x1612c, "Mc"}, {0x1612d, 0x1612f, "Mn"},
    {0x16130, 0x16139, "Nd"}, {0x16d40, 0x16d42, "Lm"}, {0x16d43, 0x16d6a, "Lo"},
    {0x16d6b, 0x16d6c, "Lm"}, {0x16d6d, 0x16d6f, "Po"}, {0x16d70, 0x16d79, "Nd"},
    {0x18cff, 0x18cff, "Lo"}, {0x1b132, 0x1b132, "Lo"}, {0x1b155, 0x1b155, "Lo"},
    {0x1cc00, 0x1ccef, "So"}, {0x1ccf0, 0x1ccf9, "Nd"}, {0x1cd00, 0x1ceb3, "So"},
    {0x1d2c0, 0x1d2d3, "No"}, {0x1df25, 0x1df2a, "Ll"}, {0x1e030, 0x1e06d, "Lm"},
    {0x1e08f, 0x1e08f, "Mn"}, {0x1e4d0, 0x1e4ea, "Lo"}, {0x1e4eb, 0x1e4eb, "Lm"},
    {0x1e4ec, 0x1e4ef, "Mn"}, {0x1e4f0, 0x1e4f9, "Nd"}, {0x1e5d0, 0x1e5ed, "Lo"},
    {0x1e5ee, 0x1e5ef, "Mn"}, {0x1e5f0, 0x1e5f0, "Lo"}, {0x1e5f1, 0x1e5fa, "Nd"},
    {0x1e5ff, 0x1e5ff, "Po"}, {0x1f6dc, 0x1f6dc, "So"}, {0x1f774, 0x1f776, "So"},
    {0x1f77b, 0x1f77f, "So"}, {0x1f7d9, 0x1f7d9, "So"}, {0x1f8b2, 0x1f8bb, "So"},
    {0x1f8c0, 0x1f8c1, "So"}, {0x1fa75, 0x1fa77, "So"}, {0x1fa87, 0x1fa89, "So"},
    {0x1fa8f, 0x1fa8f, "So"}, {0x1faad, 0x1faaf, "So"}, {0x1fabb, 0x1fabf, "So"},
    {0x1fac6, 0x1fac6, "So"}, {0x1face, 0x1facf, "So"}, {0x1fada, 0x1fadc, "So"},
    {0x1fadf, 0x1fadf, "So"}, {0x1fae8, 0x1fae9, "So"}, {0x1faf7, 0x1faf8, "So"},
    {0x1fbcb, 0x1fbef, "So"}, {0x2b739, 0x2b739, "Lo"}, {0x2ebf0, 0x2ee5d, "Lo"},
    {0x31350, 0x323af, "Lo"}};

static const code_range spaces[] = {{0x09, 0x0d},
                                    {0x20, 0x20},
                                    {0x85, 0x85},
                                    {0xa0, 0xa0},
                                    {0x1680, 0x1680},
                                    {0x2000, 0x200a},
                                    {0x2028, 0x2029},
                                    {0x202f, 0x202f},
                                    {0x205f, 0x205f},
                                    {0x3000, 0x3000},
                                    {0}};
static const code_range enclosed_letters[] = {
    {0x24b6, 0x24e9}, {0x1f130, 0x1f149}, {0x1f150, 0x1f169}, {0x1f170, 0x1f189}, {0}};
/* PCRE2's own \p{Han} also has the punctuation that several scripts share. */
static const code_range han[] = {{0x2e80, 0x2e99},
                                 {0x2e9b, 0x2ef3},
                                 {0x2f00, 0x2fd5},
                                 {0x3005, 0x3005},
                                 {0x3007, 0x3007},
                                 {0x3021, 0x3029},
                                 {0x3038, 0x303b},
                                 {0x3400, 0x4dbf},
                                 {0x4e00, 0x9fff},
                                 {0xf900, 0xfa6d},
                                 {0xfa70, 0xfad9},
                                 {0x16fe2, 0x16fe3},
                                 {0x16ff0, 0x16ff1},
                                 {0x20000, 0x2a6df},
                                 {0x2a700, 0x2b739},
                                 {0x2b740, 0x2b81d},
                                 {0x2b820, 0x2cea1},
                                 {0x2ceb0, 0x2ebe0},
                                 {0x2ebf0, 0x2ee5d},
                                 {0x2f800, 0x2fa1d},
                                 {0x30000, 0x3134a},
                                 {0x31350, 0x323af},
                                 {0}};

const character_set white_space = {"", spaces}, han_script = {"", han},
                    word_characters = {"L M Nd Nl Pc", enclosed_letters};

static int compare_to_range(const void *code, const void *row)
{
    const code_range *range = row;
    return (*(const int32_t *)code > range->last) - (*(const int32_t *)code < range->first);
}

const void *find_range(const void *rows, size_t count, size_t row_size, int32_t code)
{
    return bsearch(&code, rows, count, row_size, compare_to_range);
}

/* Whether the space-separated `names` include a category. A one-letter name includes every category
 * that starts with that letter. */
static bool includes_category(const char *names, const char *category)
{
    for (const char *at = names; (at = strchr(at, category[0])); at++) {
        if (at[1] == category[1] || at[1] == ' ' || !at[1]) return true;
    }
    return false;
}

bool is_category_name(const char *name)
{
    static const char all[] =
        "Lu Ll Lt Lm Lo Mn Mc Me Nd Nl No Pc Pd Ps Pe Pi Pf Po Sm Sc Sk So Zs Zl Zp Cc Cf Cs Co Cn";
    return name[0] >= 'A' && name[0] <= 'Z' && strlen(name) <= 2 && strstr(all, name);
}

bool character_set_contains(const character_set *set, int32_t code)
{
    for (const code_range *range = set->ranges; range && range->last; range++) {
        if (code >= range->first && code <= range->last) return true;
    }
    if (!*set->categories) return false;
    const recent_range *row =
        find_range(recent_ranges, COUNT_OF(recent_ranges), sizeof *recent_ranges, code);
    return includes_category(set->categories, row ? row->category : utf8proc_category_string(code));
}

static void add_range(byte_buffer *out, int32_t first, int32_t last)
{
    buffer_format(out, "\\x{%x}-\\x{%x}", (unsigned)first, (unsigned)last);
}

static void add_explicit_ranges(byte_buffer *out, const character_set *set, bool complement,
                                const character_set *removed)
{
    int32_t first = -1;
    for (int32_t code = 0; code <= CODE_POINTS; code++) {
        const bool member = code < CODE_POINTS && !is_surrogate(code) &&
                            character_set_contains(set, code) != complement &&
                            !(removed && character_set_contains(removed, code));
        if (member && first < 0) first = code;
        if (member || first < 0) continue;
        add_range(out, first, code - 1);
        first = -1;
    }
}

static void add_recent_members(byte_buffer *out, const char *categories)
{
    for (size_t i = 0; i < COUNT_OF(recent_ranges); i++) {
        if (!includes_category(categories, recent_ranges[i].category)) continue;
        const int32_t first = recent_ranges[i].first;
        while (i + 1 < COUNT_OF(recent_ranges) &&
               recent_ranges[i + 1].first == recent_ranges[i].last + 1 &&
               includes_category(categories, recent_ranges[i + 1].category))
            i++;
        add_range(out, first, recent_ranges[i].last);
    }
}

/* PCRE2's built-in categories are much faster than explicit ranges, but a character class can only
 * add characters to them. Sets that would need characters removed are written as ranges. */
void character_set_to_pcre2(byte_buffer *out, const character_set *set, bool complement)
{
    const char *names = set->categories;
    if (complement || includes_category(names, "Cn") ||
        (includes_category(names, "Mn") && !includes_category(names, "Mc"))) {
        add_explicit_ranges(out, set, complement, NULL);
        return;
    }
    for (const code_range *range = set->ranges; range && range->last; range++)
        add_range(out, range->first, range->last);
    for (const char *at = names; *at; at += strspn(at, " ")) {
        const size_t length = strcspn(at, " ");
        buffer_format(out, "\\p{%.*s}", (int)length, at);
        at += length;
    }
    add_recent_members(out, names);
}

void character_difference_to_pcre2(byte_buffer *out, const character_set *set,
                                   const character_set *removed)
{
    add_explicit_ranges(out, set, false, removed);
}

const char *skip_white_space(const char *start, const char *end)
{
    while (start < end && is_white_space(utf8_at(start))) utf8_next(&start);
    return start;
}

const char *trim_white_space(const char *start, const char *end)
{
    while (end > start && is_white_space(utf8_before(end))) utf8_previous(&end);
    return end;
}
