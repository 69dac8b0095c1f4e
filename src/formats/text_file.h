/* Reading a text or JSON Lines file in pieces, decompressed and decoded. */
#pragma once

#include "base/text.h"
#include "formats/encoding.h"
#include "formats/unpack.h"

/* A zeroed struct is a closed file. */
typedef struct {
    unpacker source;
    bool records; /* The file is JSON Lines. */
    bool raw;     /* Its bytes are returned without decoding. */
    bool ended;
    transcoder transcoder;
    byte_buffer undecoded, decoded;
} text_file;

/* Whether the file's name says that it is JSON Lines. */
bool holds_records(const char *path);

/* Adds the files that a path or a glob names. A folder stands for the JSON Lines files in it. */
moiety_status data_paths_expand(const char *pattern, text_list *paths, moiety_error *err);

/* Refuses binary formats. `raw` applies only to plain text: JSON Lines is always decoded. Close the
 * file even after a failure. */
moiety_status text_file_open(text_file *f, const char *path, bool raw, moiety_error *err);

/* Appends the next piece to `out`. Unless the file is `raw`, a piece is whole UTF-8 characters,
 * without the byte order mark and with LF for each CRLF. */
moiety_status text_file_read(text_file *f, byte_buffer *out, moiety_error *err);
void text_file_close(text_file *f);
