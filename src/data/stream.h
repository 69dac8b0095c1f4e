/* A stream of token ids: one or more files end to end, mapped rather than loaded. */
#pragma once

#include "base/checksum.h"
#include "base/mapped_file.h"
#include "formats/npy.h"

typedef struct {
    mapped_file ids;
    integer_layout layout;
    int64_t first; /* its first id's place in the stream */
} stream_file;

/* All zero is an empty stream. */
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
} stray_id;

/* Reads a file's ids once, and adds them unless one is a stray. */
moiety_status stream_add(token_stream *stream, const input_file *file, integer_layout layout,
                         int64_t vocab_size, stray_id *stray, moiety_error *err);
void stream_close(token_stream *stream);

uint64_t stream_fingerprint(const token_stream *stream);

void stream_read(const token_stream *stream, mapped_reader *reader, int64_t first, int64_t count,
                 int32_t *ids);
