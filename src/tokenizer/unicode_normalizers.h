/* The normalizers that Unicode data defines: NFC, NFD, NFKC, NFKD, Lowercase and StripAccents. */
#pragma once

#include "tokenizer/unicode.h"

typedef enum {
    NORMALIZER_NFC,
    NORMALIZER_NFD,
    NORMALIZER_NFKC,
    NORMALIZER_NFKD,
    NORMALIZER_LOWERCASE,
    NORMALIZER_STRIP_ACCENTS,
} unicode_normalizer;

/* Appends the normalized text to `out`. */
void unicode_normalize(byte_buffer *out, const char *text, size_t size,
                       unicode_normalizer normalizer);

/* Whether every text can be normalized in two separate chunks that meet between `*a` and `*b`. If
 * so, `*a` and `*b` are set to the characters that are adjacent there after normalization. */
bool unicode_normalizer_allows_boundary(unicode_normalizer normalizer, int32_t *a, int32_t *b);
