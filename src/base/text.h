/* String formatting, string lists, and "did you mean" suggestions. */
#pragma once

#include "base/error.h"

/* Returns a new string for the caller to free, or NULL if it is out of memory. */
char *text_format(const char *format, ...) PRINTF_LIKE(1);

/* Ignores the case of ASCII letters. */
bool text_ends_with(const char *text, const char *suffix);

/* A short string, such as "3.2 GB", that is returned by value so that it can be used in an argument
 * list. */
typedef struct {
    char text[24];
} short_text;
short_text text_bytes(double bytes);

/* Normalizes a letter of a key for suggestions: to lower case, and a hyphen to an underscore. */
char key_letter(char letter);

/* The search for a suggestion. Set `typed`, and pass every valid word to nearest_offer. `best` is
 * then the word nearest to `typed`, or NULL if no word is near. */
typedef struct {
    const char *typed;
    const char *best;
    size_t distance; /* 0 only for an exact match */
} nearest_word;
void nearest_offer(nearest_word *nearest, const char *word);

/* A list that owns its strings. A zeroed struct is an empty list. */
typedef struct {
    char **items;
    size_t count;
} text_list;

moiety_status text_list_add(text_list *list, moiety_error *err, const char *format, ...)
    PRINTF_LIKE(3);
/* Sorts the items from index `from` on, bytewise. */
void text_list_sort(text_list *list, size_t from);
void text_list_clear(text_list *list);
