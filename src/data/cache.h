/* The cache of token ids: for each file of text or JSON Lines, one that is named by a checksum of
 * its content and of all that decides its ids. A cached file appears whole or not at all, and one
 * that does not match its own checksum is made again. */
#pragma once

#include "base/buffer.h"
#include "base/progress.h"
#include "data/corpus.h"
#include "tokenizer/encoder.h"

typedef struct {
    const char *folder; /* NULL: the ids go to a file without a name, in TMPDIR */
    text_encoder *encoder;
    int threads;
    progress_counter
        *progress; /* in bytes of the sources; it also hears, with no advance, of other work */
} token_cache;

/* All zero is a closed one. */
typedef struct {
    input_file file;
    integer_layout ids;
    int64_t examples; /* if there are any, all the ids are theirs */
    bool is_new;
} cached_ids;

/* Opens the ids of a file, tokenizing it first if need be. Close `out->file` even after a failure.
 */
moiety_status cache_open(cached_ids *out, const token_cache *cache, const input_file *source,
                         moiety_error *err);

/* With places that count from the file's first id. */
moiety_status cache_read_examples(const cached_ids *cached, example *examples, moiety_error *err);

/* Removes the unfinished files of jobs that were killed. */
void cache_sweep(const char *folder);
