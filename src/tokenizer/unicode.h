/* Unicode as the tokenizers library sees it. Its patterns know Unicode 16, its case and digits 17,
 * its normal forms 9 and its punctuation 8, whatever the system's libraries know. */
#pragma once

#include "formats/utf8.h"

enum { CODE_POINTS = 0x110000 };

typedef struct {
    int32_t first, last;
} code_range;

/* The one of `count` sorted rows that holds `code`, or NULL. Each row starts with a code_range. */
const void *find_range(const void *rows, size_t count, size_t row_size, int32_t code);

/* A set of characters: general categories, such as "L Nd", and ranges that end with a zero one. */
typedef struct {
    const char *categories;
    const code_range *ranges;
} character_set;

extern const character_set white_space, word_characters;

bool is_category_name(const char *name);
bool set_holds(const character_set *set, int32_t code);

/* Adds the set, or all but the set, as the inside of a PCRE2 class. */
void set_add_members(byte_buffer *out, const character_set *set, bool complement);

static inline bool is_white_space(int32_t code)
{
    return set_holds(&white_space, code);
}

/* Where the white space at the start of a text ends, and where that at its end starts. */
const char *skip_white_space(const char *start, const char *end);
const char *trim_white_space(const char *start, const char *end);
