/* Unicode character properties as the tokenizers library sees them, whatever version the system's
 * libraries implement. The tokenizers library uses Unicode 16 for regular expressions, 17 for case
 * and digits, 9 for normalization and 8 for punctuation. */
#pragma once

#include "formats/utf8.h"

enum { CODE_POINTS = 0x110000 };

typedef struct {
    int32_t first, last;
} code_range;

/* Returns the row whose range contains `code`, or NULL. The rows are sorted, and each starts with a
 * code_range. */
const void *find_range(const void *rows, size_t count, size_t row_size, int32_t code);

/* A set of characters: the union of general categories, such as "L Nd", and of a list of ranges
 * that ends with a zeroed range. */
typedef struct {
    const char *categories;
    const code_range *ranges;
} character_set;

extern const character_set white_space, word_characters, han_script;

bool is_category_name(const char *name);
bool character_set_contains(const character_set *set, int32_t code);

/* Appends the set or its complement in PCRE2 syntax, without the brackets of a character class. */
void character_set_to_pcre2(byte_buffer *out, const character_set *set, bool complement);

/* Like character_set_to_pcre2, for the characters of `set` that `removed` lacks. */
void character_difference_to_pcre2(byte_buffer *out, const character_set *set,
                                   const character_set *removed);

static inline bool is_white_space(int32_t code)
{
    return character_set_contains(&white_space, code);
}

/* These return the start of a text without its leading white space, and the end of a text without
 * its trailing white space. */
const char *skip_white_space(const char *start, const char *end);
const char *trim_white_space(const char *start, const char *end);
