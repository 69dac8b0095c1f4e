/* Strings: formatting, lists, and finding the word that a user meant. */
#pragma once

#include "base/error.h"

/* A new string for the caller to free, or NULL without memory. */
char *text_format(const char *format, ...) PRINTF_LIKE(1);

/* Ignores the case of ASCII letters. */
bool text_ends_with(const char *text, const char *suffix);

/* "3.2 GB", by value so that it can stand in an argument list. */
typedef struct {
    char text[24];
} short_text;
short_text text_bytes(double bytes);

/* A letter as keys are compared for a suggestion: in lower case, and with _ for a hyphen. */
char key_letter(char letter);

/* Offer every valid word; `best` ends as the one nearest to `typed`, or NULL if none is near. */
typedef struct {
    const char *typed;
    const char *best;
    size_t distance; /* 0 only for the very word */
} nearest_word;
void nearest_offer(nearest_word *nearest, const char *word);

/* Owns its strings. All zero is an empty list. */
typedef struct {
    char **items;
    size_t count;
} text_list;

moiety_status text_list_add(text_list *list, moiety_error *err, const char *format, ...)
    PRINTF_LIKE(3);
void text_list_sort(text_list *list, size_t from); /* bytewise, the items from `from` on */
void text_list_clear(text_list *list);
