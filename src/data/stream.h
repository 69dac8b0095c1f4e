/* A stream of token ids: the concatenation of one or more memory-mapped files. */
#pragma once

#include "base/checksum.h"
#include "base/mapped_file.h"
#include "formats/npy.h"

typedef struct {
    mapped_file ids;
    integer_layout layout;
    int64_t first; /* the position of its first id in the stream */
} stream_file;

/* A zeroed struct is an empty stream. */
typedef struct {
    stream_file *files;
    size_t file_count;
    int64_t length;
    checksum *sum; /* of the ids alone, however they are stored and split */
    int32_t largest_id;
} token_stream;

/* The first id that is outside the vocabulary. */
typedef struct {
    int64_t index, id; /* the index is -1 if there is none */
} invalid_id;

/* Scans a file's ids once, and appends the file unless an id is outside the vocabulary. Such an id
 * is reported in `*invalid`, not in the status. */
moiety_status stream_add(token_stream *stream, const input_file *file, integer_layout layout,
                         int64_t vocab_size, invalid_id *invalid, moiety_error *err);
void stream_close(token_stream *stream);

uint64_t stream_fingerprint(const token_stream *stream);

void stream_read(const token_stream *stream, mapped_reader *reader, int64_t first, int64_t count,
                 int32_t *ids);
