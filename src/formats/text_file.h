/* Reading a file of text or of JSON Lines, as people save them, piece by piece. */
#pragma once

#include "base/text.h"
#include "formats/encoding.h"
#include "formats/unpack.h"

typedef enum { CR_UNDECIDED, CR_KEPT, CR_DROPPED } carriage_returns;

/* All zero is a closed one. */
typedef struct {
    unpacker source;
    bool records; /* it holds JSON Lines */
    bool raw;     /* its unpacked bytes are handed over as they are */
    bool ended;
    transcoder transcoder;
    carriage_returns returns;
    byte_buffer undecoded, decoded;
} text_file;

bool holds_records(const char *path); /* by its name */

/* Adds the files that a path or a glob names. A folder stands for the JSON Lines files in it. */
moiety_status data_paths_expand(const char *pattern, text_list *paths, moiety_error *err);

/* Refuses kinds of file that are not text. `raw` applies to text alone: records are always cleaned.
 * Close it even after a failure. */
moiety_status text_file_open(text_file *f, const char *path, bool raw, moiety_error *err);

/* Adds the next piece to `out`. Unless `raw`, that is whole characters of UTF-8, without a byte
 * order mark. Lines end in LF in records, and in text whose first MiB has only CRLF. */
moiety_status text_file_read(text_file *f, byte_buffer *out, moiety_error *err);
void text_file_close(text_file *f);
