/* Decodes text to UTF-8 with iconv. */
#include "formats/encoding.h"

#include "base/integer.h"

#include <iconv.h>

int64_t count_newlines(const char *text, size_t size)
{
    int64_t count = 0;
    for (size_t at = 0; at < size; count++) {
        const char *found = memchr(text + at, '\n', size - at);
        if (!found) break;
        at = (size_t)(found - text) + 1;
    }
    return count;
}

/* Sets `*encoding` from the byte order mark, and returns the size of the mark, or 0 if there is
 * none. */
static size_t read_bom(const char *bytes, size_t size, const char **encoding)
{
    static const struct {
        const char *encoding, *bytes;
        size_t size;
    } boms[] = {{"UTF-32LE", "\xff\xfe\0\0", 4}, {"UTF-32BE", "\0\0\xfe\xff", 4},
                {"UTF-16LE", "\xff\xfe", 2},     {"UTF-16BE", "\xfe\xff", 2},
                {"UTF-8", BYTE_ORDER_MARK, 3},   {"UTF-8", "", 0}};
    size_t i = 0;
    while (size < boms[i].size || memcmp(bytes, boms[i].bytes, boms[i].size) != 0) i++;
    *encoding = boms[i].encoding;
    return boms[i].size;
}

/* UTF-16 and UTF-32 without a byte order mark are often valid UTF-8, and must be refused rather
 * than misread. Each of their ASCII characters has a zero byte beside it, so this checks the first
 * character, the first space and the first newline. */
static bool has_wide_characters(const char *bytes, size_t size)
{
    const char *const probes[] = {bytes, memchr(bytes, ' ', size), memchr(bytes, '\n', size)};
    for (size_t i = 0; i < COUNT_OF(probes); i++) {
        const char *at = probes[i];
        if (at && (!*at || (at > bytes && !at[-1]) || (at + 1 < bytes + size && !at[1])))
            return true;
    }
    return false;
}

/* Appends the characters up to the first invalid or incomplete one. Returns the bytes consumed. */
static size_t append_decoded(byte_buffer *out, const char *bytes, size_t size, const char *encoding)
{
    if (strcmp(encoding, "UTF-8") == 0) {
        const size_t valid = utf8_valid_size(bytes, size);
        buffer_add(out, bytes, valid);
        return valid;
    }
    size_t left = size, capacity = size / 2 * 3;
    if (!buffer_reserve(out, capacity)) return 0;
    iconv_t converter = iconv_open("UTF-8", encoding);
    out->failed |= converter == (iconv_t)-1;
    if (converter == (iconv_t)-1) return 0;
    char *from = (char *)bytes, *to = out->bytes + out->size;
    iconv(converter, &from, &left, &to, &capacity);
    iconv_close(converter);
    out->size = (size_t)(to - out->bytes);
    return size - left;
}

moiety_status transcode_chunk(transcoder *t, const char *bytes, size_t size, bool last,
                              byte_buffer *out, size_t *used, moiety_error *err)
{
    enum { MAX_CHARACTER_BYTES = 4 };
    *used = 0;
    if (!buffer_reserve(out, size)) return FAIL_MEMORY(err);
    if (size == 0) return MOIETY_OK;
    if (!t->encoding) {
        *used = read_bom(bytes, size, &t->encoding);
        if (*used == 0 && has_wide_characters(bytes, size))
            return REFUSE(err,
                          "%s:1: the text has zero bytes, like UTF-16 or UTF-32 without a byte "
                          "order mark; convert it, as with `iconv -f UTF-16LE -t UTF-8`. If it "
                          "is UTF-8, remove the zero bytes or add a byte order mark",
                          t->name);
    }
    const size_t start = out->size;
    *used += append_decoded(out, bytes + *used, size - *used, t->encoding);
    t->newlines += count_newlines(out->bytes + start, out->size - start);
    if (out->failed || size - *used < (last ? 1 : MAX_CHARACTER_BYTES))
        return buffer_status(out, err);
    return REFUSE(err,
                  "%s:%lld: byte 0x%02x is not valid %s; save the file as UTF-8 text, or convert "
                  "it with iconv",
                  t->name, (long long)t->newlines + 1, (unsigned char)bytes[*used], t->encoding);
}

moiety_status transcode_all(byte_buffer *out, const char *bytes, size_t size, const char *name,
                            moiety_error *err)
{
    size_t used;
    return transcode_chunk(&(transcoder){name}, bytes, size, true, out, &used, err);
}
