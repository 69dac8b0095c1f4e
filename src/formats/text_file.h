/* Reads a text file in chunks, which it decompresses and decodes. */
#pragma once

#include "base/range.h"
#include "formats/decompress.h"
#include "formats/encoding.h"

typedef enum {
    READ_BYTES,   /* The bytes are returned without decoding. */
    READ_DECODED, /* Line ends stay as they are. */
    READ_TEXT,    /* CRLF becomes LF. */
    READ_LINES,   /* A lone CR becomes LF too. */
} text_mode;

/* A zeroed struct is a closed file. */
typedef struct {
    decompressor source;
    text_mode mode;
    bool ended; /* The last chunk has been returned. */
    transcoder transcoder;
    byte_buffer undecoded, decoded;
} text_file;

/* Close the file even after a failure. */
moiety_status text_file_open(text_file *f, const char *path, text_mode mode, moiety_error *err);

/* Limits an open file to a range of its bytes, which starts on `line`. The file must be
 * uncompressed UTF-8. */
void text_file_limit(text_file *f, range bytes, int64_t line);

/* Appends the next chunk to `out`. Except with READ_BYTES, a chunk consists of complete UTF-8
 * characters, without the byte order mark. */
moiety_status text_file_read(text_file *f, byte_buffer *out, moiety_error *err);
void text_file_close(text_file *f);
