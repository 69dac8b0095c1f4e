/* Turning text as editors save it, in UTF-8 or UTF-16 and with or without a mark, into UTF-8. */
#pragma once

#include "formats/utf8.h"

typedef enum {
    ENCODING_UNKNOWN,
    ENCODING_UTF8,
    ENCODING_UTF16_LE,
    ENCODING_UTF16_BE
} text_encoding;

/* One file's progress. Start with all zero but the place, which is for messages. */
typedef struct {
    const char *place;
    text_encoding encoding;
    int64_t newlines;
} transcoder;

/* Adds the characters in `bytes` to `out`. `*used` leaves out one that is cut short, unless this is
 * the `last` piece. The first piece, which tells the encoding, should be all or some kilobytes. */
moiety_status transcode_piece(transcoder *t, const char *bytes, size_t size, bool last,
                              byte_buffer *out, size_t *used, moiety_error *err);

/* A whole file at once. `out->bytes` is not NULL after a success. */
moiety_status transcode_all(byte_buffer *out, const char *bytes, size_t size, const char *place,
                            moiety_error *err);

int64_t count_newlines(const char *text, size_t size);
