/* Reads a text or JSON Lines file in chunks, which it decompresses and decodes. */
#pragma once

#include "base/text.h"
#include "formats/decompress.h"
#include "formats/encoding.h"

/* A zeroed struct is a closed file. */
typedef struct {
    decompressor source;
    bool records; /* The file is JSON Lines. */
    bool raw;     /* Its bytes are returned without decoding. */
    bool ended;   /* The last chunk has been returned. */
    transcoder transcoder;
    byte_buffer undecoded, decoded;
} text_file;

/* Returns whether the file's name says that it is JSON Lines. */
bool is_json_lines_path(const char *path);

/* Opens a file, unless its name is that of a binary format. `raw` applies only to plain text: JSON
 * Lines is always decoded. Close the file even after a failure. */
moiety_status text_file_open(text_file *f, const char *path, bool raw, moiety_error *err);

/* Appends the next chunk to `out`. Unless the file is `raw`, a chunk consists of complete UTF-8
 * characters, without the byte order mark, and with each CRLF replaced by LF. */
moiety_status text_file_read(text_file *f, byte_buffer *out, moiety_error *err);
void text_file_close(text_file *f);
