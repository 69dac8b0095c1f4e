/* Adds a libFuzzer mutator for JSON and YAML values.
 *
 * Most mutations of single bytes only break a text's syntax. So half of the time, this replaces an
 * entire number or string instead, or mutates a string between its quotes. */
#include "base/range.h"

#include <ctype.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t max_size);
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t max_size, unsigned seed);

static const char *const values[] = {"0",
                                     "1",
                                     "2",
                                     "3",
                                     "5",
                                     "8",
                                     "-1",
                                     "0.5",
                                     "1e-300",
                                     "1.7976931348623157e308",
                                     "4096",
                                     "65536",
                                     "16777216",
                                     "2147483647",
                                     "4294967296",
                                     "4611686018427387904",
                                     "9223372036854775807",
                                     "-9223372036854775808",
                                     "null",
                                     "true",
                                     "false",
                                     "[]",
                                     "{}",
                                     "[0,1]",
                                     "\"\""};

/* Returns the number or string that starts at `at`, or an empty range if there is none. */
static range value_at(const uint8_t *data, int64_t size, int64_t at)
{
    int64_t end = at;
    if (data[at] == '"') {
        for (end++; end < size && data[end] != '"';) end += 1 + (data[end] == '\\');
        return (range){at, end < size ? end + 1 - at : 0};
    }
    while (end < size && (isdigit(data[end]) || (end > at && data[end] == '.'))) end++;
    return (range){at, end - at};
}

/* Picks a random number or string that is not a key, and follows punctuation or a space. */
static range pick_value(const uint8_t *data, int64_t size, unsigned *seed)
{
    range picked = {0};
    for (int64_t at = 1, seen = 0; at < size; at++) {
        const range next =
            data[at - 1] && strchr(":,[( =", data[at - 1]) ? value_at(data, size, at) : (range){0};
        const bool is_key = range_end(next) < size && data[range_end(next)] == ':';
        if (next.count && !is_key && rand_r(seed) % ++seen == 0) picked = next;
        at += next.count;
    }
    return picked;
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t max_size, unsigned seed)
{
    enum { MAX_VALUE_BYTES = 256 };
    const range old = pick_value(data, (int64_t)size, &seed),
                other = pick_value(data, (int64_t)size, &seed);
    if (!old.count || old.count > MAX_VALUE_BYTES || other.count > MAX_VALUE_BYTES ||
        rand_r(&seed) % 2)
        return LLVMFuzzerMutate(data, size, max_size);
    uint8_t text[MAX_VALUE_BYTES];
    const char *value = values[(size_t)rand_r(&seed) % COUNT_OF(values)];
    const bool quoted = data[old.begin] == '"';
    const int strategy = rand_r(&seed) % 4;
    size_t length = strategy == 0 ? (size_t)other.count : strlen(value);
    memcpy(text, strategy == 0 ? data + other.begin : (const uint8_t *)value, length);
    if (quoted && strategy > 1) {
        memcpy(text, data + old.begin, (size_t)old.count);
        length = 2 + LLVMFuzzerMutate(text + 1, (size_t)old.count - 2, MAX_VALUE_BYTES - 2);
        text[length - 1] = '"';
    }
    const size_t after = size - (size_t)range_end(old), total = (size_t)old.begin + length + after;
    if (total > max_size) return LLVMFuzzerMutate(data, size, max_size);
    memmove(data + old.begin + length, data + range_end(old), after);
    memcpy(data + old.begin, text, length);
    return total;
}
