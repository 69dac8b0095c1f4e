/* Turning text as editors save it into UTF-8. */
#include "formats/encoding.h"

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

/* In UTF-16 the upper bytes of most alphabets are control codes, and those of ASCII are zero. */
static bool looks_like_utf16(const unsigned char *bytes, size_t size, size_t upper)
{
    enum { FEWEST_UNITS = 4, MAX_UNITS = 2048 };
    const size_t units = size / 2 < MAX_UNITS ? size / 2 : MAX_UNITS;
    size_t controls = 0, upper_zeros = 0, lower_zeros = 0;
    for (size_t i = 0; i < units; i++) {
        controls += bytes[2 * i + upper] < ' ';
        upper_zeros += bytes[2 * i + upper] == 0;
        lower_zeros += bytes[2 * i + 1 - upper] == 0;
    }
    return units >= FEWEST_UNITS && 2 * controls > units &&
           upper_zeros > units / 16 + 4 * lower_zeros;
}

static bool starts_with(const char *bytes, size_t size, const char *mark, size_t mark_size)
{
    return size >= mark_size && memcmp(bytes, mark, mark_size) == 0;
}

static moiety_status find_encoding(transcoder *t, const char *bytes, size_t size, size_t *mark,
                                   moiety_error *err)
{
    if (starts_with(bytes, size, "\xff\xfe\0\0", 4) || starts_with(bytes, size, "\0\0\xfe\xff", 4))
        return REFUSE(err, "%s is in UTF-32; save it as UTF-8", t->place);
    const bool little = starts_with(bytes, size, "\xff\xfe", 2);
    *mark = starts_with(bytes, size, BYTE_ORDER_MARK, 3)        ? 3
            : little || starts_with(bytes, size, "\xfe\xff", 2) ? 2
                                                                : 0;
    t->encoding = ENCODING_UTF8;
    if (*mark == 2)
        t->encoding = little ? ENCODING_UTF16_LE : ENCODING_UTF16_BE;
    else if (*mark == 0 && looks_like_utf16((const unsigned char *)bytes, size, 1))
        t->encoding = ENCODING_UTF16_LE;
    else if (*mark == 0 && looks_like_utf16((const unsigned char *)bytes, size, 0))
        t->encoding = ENCODING_UTF16_BE;
    return MOIETY_OK;
}

static int32_t unit_at(const char *bytes, text_encoding encoding)
{
    const int upper = encoding == ENCODING_UTF16_LE;
    return (unsigned char)bytes[upper] << 8 | (unsigned char)bytes[!upper];
}

/* Each stops before the first character that is not whole and valid. */
static size_t add_utf16(byte_buffer *out, const char *bytes, size_t size, text_encoding encoding)
{
    size_t at = 0;
    while (size - at >= 2) {
        int32_t code = unit_at(bytes + at, encoding);
        if (is_surrogate(code))
            code = size - at >= 4 ? surrogates_join(code, unit_at(bytes + at + 2, encoding)) : -1;
        if (code < 0) break;
        utf8_add(out, code);
        at += code > 0xffff ? 4 : 2;
    }
    return at;
}

static size_t add_utf8(byte_buffer *out, const char *bytes, size_t size)
{
    const size_t valid = utf8_valid_size(bytes, size);
    buffer_add(out, bytes, valid);
    return valid;
}

moiety_status transcode_piece(transcoder *t, const char *bytes, size_t size, bool last,
                              byte_buffer *out, size_t *used, moiety_error *err)
{
    enum { LONGEST_CHARACTER = 4 };
    *used = 0;
    if (!buffer_reserve(out, size)) return FAIL_MEMORY(err);
    if (size == 0) return MOIETY_OK;
    if (t->encoding == ENCODING_UNKNOWN && find_encoding(t, bytes, size, used, err))
        return MOIETY_BAD_INPUT;
    const size_t start = out->size;
    *used += t->encoding == ENCODING_UTF8
                 ? add_utf8(out, bytes + *used, size - *used)
                 : add_utf16(out, bytes + *used, size - *used, t->encoding);
    t->newlines += count_newlines(out->bytes + start, out->size - start);
    if (size - *used < (last ? 1 : LONGEST_CHARACTER)) return buffer_status(out, err);

    const long long line = t->newlines + 1;
    if (t->encoding != ENCODING_UTF8)
        return REFUSE(err, "%s:%lld: this UTF-16 holds half a character; save it again as UTF-8",
                      t->place, line);
    return REFUSE(
        err,
        "%s:%lld: byte 0x%02x is not valid UTF-8; save the file as UTF-8 text, or convert "
        "it with iconv",
        t->place, line, (unsigned char)bytes[*used]);
}

moiety_status transcode_all(byte_buffer *out, const char *bytes, size_t size, const char *place,
                            moiety_error *err)
{
    size_t used;
    return transcode_piece(&(transcoder){place}, bytes, size, true, out, &used, err);
}
