/* A 64-bit checksum (XXH3) of a stream of bytes, to verify saved files and to fingerprint data. */
#pragma once

#include "base/text.h"

typedef struct checksum checksum;

checksum *checksum_new(void); /* Returns NULL if it is out of memory. */
void checksum_add(checksum *sum, const void *bytes, size_t size);
uint64_t checksum_value(const checksum *sum);
void checksum_free(checksum *sum);

/* The checksum of one buffer. */
uint64_t checksum_of(const void *bytes, size_t size, uint64_t seed);

/* Formats a checksum as 16 hexadecimal digits. */
short_text checksum_text(uint64_t value);
