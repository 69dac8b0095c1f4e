/* A stream of token ids: one or more files end to end, mapped rather than loaded. */
#pragma once

#include "base/text.h"
#include "formats/npy.h"
#include "formats/tokenizer.h"

typedef struct {
    unsigned char *mapped;
    size_t mapped_bytes;
    integer_layout layout;
    int64_t first; /* its first id's place in the stream */
} stream_file;

/* All zero is an empty stream. */
typedef struct {
    stream_file *files;
    size_t file_count;
    int64_t length;
    bool has_text;
    uint64_t fingerprint; /* of the ids alone, however they are stored and split */
} token_stream;

/* Opens every file that the paths or globs name, and reads each once to check its ids against the
 * vocabulary. Text becomes its bytes, unless the model has another tokenizer. */
moiety_status stream_open(token_stream *stream, const text_list *patterns, int64_t vocab_size,
                          tokenizer_kind kind, moiety_error *err);
void stream_close(token_stream *stream);

void stream_read(const token_stream *stream, int64_t first, int64_t count, int32_t *ids);
