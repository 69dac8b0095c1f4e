/* Decodes text to UTF-8. A file is UTF-8 unless its byte order mark says UTF-16 or UTF-32. */
#pragma once

#include "formats/utf8.h"

/* The state of decoding one file. Set `name`, and leave the other fields zero. */
typedef struct {
    const char *name;     /* the file's name in messages */
    const char *encoding; /* iconv's name for the encoding, or NULL before the first chunk */
    int64_t newlines;     /* the number of line ends decoded so far */
} transcoder;

/* Appends `bytes` to `out` as UTF-8, without the byte order mark, and sets `*used` to the number of
 * bytes consumed. An incomplete character at the end is left for the next call, and is an error in
 * the `last` chunk. The first chunk should be the whole file, or some kilobytes of it. */
moiety_status transcode_chunk(transcoder *t, const char *bytes, size_t size, bool last,
                              byte_buffer *out, size_t *used, moiety_error *err);

/* Decodes a whole file. `out->bytes` is not NULL after a success. */
moiety_status transcode_all(byte_buffer *out, const char *bytes, size_t size, const char *name,
                            moiety_error *err);

int64_t count_newlines(const char *text, size_t size);
