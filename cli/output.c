/* Printing failures and JSON. */
#include "command.h"

#include <stdlib.h>
#include <string.h>

int exit_status_of(moiety_status failure)
{
    return failure == MOIETY_BAD_INPUT || failure == MOIETY_DAMAGED ? EXIT_BAD_INPUT : EXIT_FAILED;
}

int report_failure(moiety_status status, const moiety_error *err)
{
    fprintf(stderr, "moiety: error: %s\n", err->message);
    return exit_status_of(status);
}

int report_no_memory(void)
{
    return report_failure(MOIETY_NO_MEMORY, &(moiety_error){"out of memory"});
}

/* How many bytes could belong to the character that starts here; `*whole` says if they finish it.
 */
static size_t character_length(const unsigned char *at, size_t left, bool *whole)
{
    const unsigned lead = at[0];
    *whole = lead < 0x80;
    if (lead < 0xc2 || lead > 0xf4) return 1;
    const size_t needed = 2 + (size_t)(lead >= 0xe0) + (size_t)(lead >= 0xf0);
    /* The second byte's range rules out long forms, surrogates and values past U+10FFFF. */
    unsigned low = lead == 0xe0 ? 0xa0 : lead == 0xf0 ? 0x90 : 0x80;
    unsigned high = lead == 0xed ? 0x9f : lead == 0xf4 ? 0x8f : 0xbf;
    size_t length = 1;
    for (; length < needed && length < left && at[length] >= low && at[length] <= high; length++) {
        low = 0x80;
        high = 0xbf;
    }
    *whole = length == needed;
    return length;
}

json_t *json_text(const char *bytes, size_t size)
{
    static const char replacement[3] = "\xef\xbf\xbd";
    char *clean = malloc(sizeof replacement * size + 1);
    if (!clean) return NULL;
    size_t written = 0;
    for (size_t at = 0; at < size;) {
        bool whole;
        const size_t length =
            character_length((const unsigned char *)bytes + at, size - at, &whole);
        memcpy(clean + written, whole ? bytes + at : replacement,
               whole ? length : sizeof replacement);
        written += whole ? length : sizeof replacement;
        at += length;
    }
    json_t *text = json_stringn(clean, written);
    free(clean);
    return text;
}

void set_or_drop(json_t **object, const char *key, json_t *value)
{
    if (json_object_set_new(*object, key, value) == 0) return;
    json_decref(*object);
    *object = NULL;
}

int print_json(json_t *value)
{
    const bool printed = json_dumpf(value, stdout, JSON_REAL_PRECISION(10)) == 0;
    json_decref(value);
    if (!printed && !ferror(stdout)) return report_no_memory();
    putchar('\n');
    return EXIT_DONE;
}
