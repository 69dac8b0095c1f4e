/* Decoding text to UTF-8, through iconv. */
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

/* Returns the size of the byte order mark, which is 0 if there is none. */
static size_t read_mark(const char *bytes, size_t size, const char **encoding)
{
    static const struct {
        const char *encoding, *bytes;
        size_t size;
    } marks[] = {{"UTF-32LE", "\xff\xfe\0\0", 4}, {"UTF-32BE", "\0\0\xfe\xff", 4},
                 {"UTF-16LE", "\xff\xfe", 2},     {"UTF-16BE", "\xfe\xff", 2},
                 {"UTF-8", BYTE_ORDER_MARK, 3},   {"UTF-8", "", 0}};
    size_t i = 0;
    while (size < marks[i].size || memcmp(bytes, marks[i].bytes, marks[i].size) != 0) i++;
    *encoding = marks[i].encoding;
    return marks[i].size;
}

/* UTF-16 and UTF-32 without a mark often pass as valid UTF-8, but each of their ASCII characters
 * has a zero byte beside it. This looks at the first character, space and newline. */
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
static size_t add_valid(byte_buffer *out, const char *bytes, size_t size, const char *encoding)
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

moiety_status transcode_piece(transcoder *t, const char *bytes, size_t size, bool last,
                              byte_buffer *out, size_t *used, moiety_error *err)
{
    enum { LONGEST_CHARACTER = 4 };
    *used = 0;
    if (!buffer_reserve(out, size)) return FAIL_MEMORY(err);
    if (size == 0) return MOIETY_OK;
    if (!t->encoding) {
        *used = read_mark(bytes, size, &t->encoding);
        if (*used == 0 && has_wide_characters(bytes, size))
            return REFUSE(err,
                          "%s:1: the text has zero bytes, like UTF-16 or UTF-32 without a byte "
                          "order mark; convert it, as with `iconv -f UTF-16LE -t UTF-8`. If it "
                          "is UTF-8, remove the zero bytes or add a byte order mark",
                          t->place);
    }
    const size_t start = out->size;
    *used += add_valid(out, bytes + *used, size - *used, t->encoding);
    t->newlines += count_newlines(out->bytes + start, out->size - start);
    if (out->failed || size - *used < (last ? 1 : LONGEST_CHARACTER))
        return buffer_status(out, err);
    return REFUSE(err,
                  "%s:%lld: byte 0x%02x is not valid %s; save the file as UTF-8 text, or convert "
                  "it with iconv",
                  t->place, (long long)t->newlines + 1, (unsigned char)bytes[*used], t->encoding);
}

moiety_status transcode_all(byte_buffer *out, const char *bytes, size_t size, const char *place,
                            moiety_error *err)
{
    size_t used;
    return transcode_piece(&(transcoder){place}, bytes, size, true, out, &used, err);
}
