/* A 64-bit checksum (XXH3) of a stream of bytes, for saved files and for recognising data. */
#pragma once

#include "base/text.h"

typedef struct checksum checksum;

checksum *checksum_new(void); /* NULL without memory */
void checksum_add(checksum *sum, const void *bytes, size_t size);
uint64_t checksum_value(const checksum *sum);
void checksum_free(checksum *sum);

/* Of one piece, at once. */
uint64_t checksum_of(const void *bytes, size_t size, uint64_t seed);

/* Sixteen hexadecimal digits. */
short_text checksum_text(uint64_t value);
