/* Encodes and validates UTF-8 with utf8proc. */
#include "formats/utf8.h"

#include <utf8proc.h>

size_t utf8_encode(int32_t code, char *bytes)
{
    return (size_t)utf8proc_encode_char(code, (uint8_t *)bytes);
}

void utf8_add(byte_buffer *out, int32_t code)
{
    char bytes[4];
    buffer_add(out, bytes, utf8_encode(code, bytes));
}

/* Returns the size of the character that starts here, or 0 if it is invalid or incomplete. */
static size_t character_size(const char *text, size_t size)
{
    int32_t code;
    const utf8proc_ssize_t length =
        utf8proc_iterate((const uint8_t *)text, (utf8proc_ssize_t)size, &code);
    return length > 0 ? (size_t)length : 0;
}

size_t utf8_valid_size(const char *text, size_t size)
{
    size_t at = 0;
    while (at < size) {
        uint64_t word = ~(uint64_t)0;
        if (size - at >= sizeof word) memcpy(&word, text + at, sizeof word);
        const size_t step = !(word & 0x8080808080808080) ? sizeof word
                            : !(text[at] & 0x80)         ? 1
                                                         : character_size(text + at, size - at);
        if (step == 0) break;
        at += step;
    }
    return at;
}

/* Returns how many invalid bytes one U+FFFD replaces: the longest prefix that continuation bytes
 * could complete to a character, or else one byte. */
static size_t invalid_sequence_size(const char *bytes, size_t size)
{
    for (size_t length = size < 3 ? size : 3; length > 1; length--) {
        char completed[4] = {0, 0, '\x80', '\x80'};
        memcpy(completed, bytes, length);
        if (character_size(completed, sizeof completed) > length) return length;
    }
    return 1;
}

void utf8_add_lossy(byte_buffer *out, const char *bytes, size_t size)
{
    for (size_t at = 0; at < size;) {
        const size_t valid = utf8_valid_size(bytes + at, size - at);
        buffer_add(out, bytes + at, valid);
        at += valid;
        if (at == size) break;
        buffer_add(out, REPLACEMENT_CHARACTER, 3);
        at += invalid_sequence_size(bytes + at, size - at);
    }
}
