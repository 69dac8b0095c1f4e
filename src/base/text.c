/* String formatting, string lists, and "did you mean" suggestions. */
#include "base/text.h"

#include "base/integer.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

static char *format_args(const char *format, va_list args)
{
    char *text = NULL;
    return vasprintf(&text, format, args) < 0 ? NULL : text;
}

char *text_format(const char *format, ...)
{
    va_list args;
    va_start(args, format);
    char *text = format_args(format, args);
    va_end(args);
    return text;
}

bool text_ends_with(const char *text, const char *suffix)
{
    const size_t length = strlen(text), tail = strlen(suffix);
    return length >= tail && strcasecmp(text + length - tail, suffix) == 0;
}

short_text text_bytes(double bytes)
{
    static const char *const units[] = {"bytes", "kB", "MB", "GB", "TB", "PB"};
    size_t unit = 0;
    for (; bytes >= 1000 && unit + 1 < COUNT_OF(units); unit++) bytes /= 1000;
    short_text out;
    snprintf(out.text, sizeof out.text, "%.*f %s", unit ? 1 : 0, bytes, units[unit]);
    return out;
}

enum { LONGEST_WORD = 63 };

char key_letter(char letter)
{
    if (letter >= 'A' && letter <= 'Z') return (char)(letter - 'A' + 'a');
    return (char)(letter == '-' ? '_' : letter);
}

static bool same_letter(char a, char b)
{
    return key_letter(a) == key_letter(b);
}

/* The Damerau-Levenshtein distance: the insertions, deletions, substitutions and transpositions
 * that turn one word into the other. */
static size_t edit_distance(const char *a, size_t a_length, const char *b, size_t b_length)
{
    uint8_t cost[LONGEST_WORD + 1][LONGEST_WORD + 1] = {{0}};
    for (size_t i = 0; i <= a_length; i++) {
        for (size_t j = 0; j <= b_length; j++) {
            int64_t best = (int64_t)(i + j);
            if (i && j) {
                best = min_i64(cost[i - 1][j], cost[i][j - 1]) + 1;
                best = min_i64(best, cost[i - 1][j - 1] + !same_letter(a[i - 1], b[j - 1]));
            }
            if (i > 1 && j > 1 && same_letter(a[i - 1], b[j - 2]) &&
                same_letter(a[i - 2], b[j - 1]))
                best = min_i64(best, cost[i - 2][j - 2] + 1);
            cost[i][j] = (uint8_t)best;
        }
    }
    return cost[a_length][b_length];
}

/* A typo is one edit in a word of 3 letters or more, or two edits in a word of 8 or more. A prefix
 * that has at least two thirds of the other word is also near. */
static bool is_near(const char *a, const char *b, size_t edits)
{
    const size_t shorter = strnlen(a, strlen(b)), longer = strlen(a) + strlen(b) - shorter;
    if (edits <= (size_t)(longer >= 3) + (longer >= 8)) return true;
    return strncmp(a, b, shorter) == 0 && 3 * edits <= longer;
}

void nearest_offer(nearest_word *nearest, const char *word)
{
    const size_t typed = strlen(nearest->typed), length = strlen(word);
    if (typed > LONGEST_WORD || length > LONGEST_WORD) return;
    const size_t lower_bound = typed > length ? typed - length : length - typed;
    if (nearest->best && lower_bound >= nearest->distance) return;
    const size_t edits = edit_distance(nearest->typed, typed, word, length);
    const size_t distance = edits + (strcmp(nearest->typed, word) != 0);
    if (!is_near(nearest->typed, word, edits)) return;
    if (nearest->best && distance >= nearest->distance) return;
    nearest->best = word;
    nearest->distance = distance;
}

moiety_status text_list_add(text_list *list, moiety_error *err, const char *format, ...)
{
    /* The capacity is the next power of two, so the list is full when the count is a power of
     * two. */
    if ((list->count & (list->count - 1)) == 0) {
        char **grown = realloc(list->items, (list->count ? 2 * list->count : 1) * sizeof *grown);
        if (!grown) return FAIL_MEMORY(err);
        list->items = grown;
    }
    va_list args;
    va_start(args, format);
    char *text = format_args(format, args);
    va_end(args);
    if (!text) return FAIL_MEMORY(err);
    list->items[list->count++] = text;
    return MOIETY_OK;
}

static int compare_items(const void *a, const void *b)
{
    return strcmp(*(char *const *)a, *(char *const *)b);
}

void text_list_sort(text_list *list, size_t from)
{
    if (from < list->count)
        qsort(list->items + from, list->count - from, sizeof *list->items, compare_items);
}

void text_list_clear(text_list *list)
{
    for (size_t i = 0; i < list->count; i++) free(list->items[i]);
    free(list->items);
    *list = (text_list){0};
}
