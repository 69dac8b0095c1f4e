/* The normalisers that are Unicode's own: normal forms, lower case and stripped accents. */
#pragma once

#include "tokenizer/unicode.h"

typedef enum {
    FORM_NFC,
    FORM_NFD,
    FORM_NFKC,
    FORM_NFKD,
    FORM_LOWERCASE,
    FORM_UNACCENTED,
} normal_form;

void add_in_form(byte_buffer *out, const char *text, size_t size, normal_form form);

/* True if, in any text, the form of the whole is that of the part up to `*a` and that of the part
 * from `*b` on. They then become the characters that meet there afterwards. */
bool form_keeps_apart(normal_form form, int32_t *a, int32_t *b);
