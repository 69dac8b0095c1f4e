/* The cache of token ids. Each text or JSON Lines file has one cache file, named by a checksum of
 * the source's content and of everything else that decides its ids. A cache file is written
 * atomically, and is rebuilt if it does not match its own checksum. */
#pragma once

#include "base/buffer.h"
#include "base/progress.h"
#include "data/corpus.h"
#include "tokenizer/encoder.h"

typedef struct {
    const char *folder; /* If NULL, the ids go to an unlinked file in TMPDIR. */
    text_encoder *encoder;
    int threads;
    progress_counter
        /* Counts bytes of the source files. Other work calls it too, without advancing it. */
        *progress;
} token_cache;

/* A zeroed struct is a closed file. */
typedef struct {
    input_file file;
    integer_layout ids;
    int64_t examples; /* If this is not 0, all the ids belong to examples. */
    bool is_new;
} cached_ids;

/* Opens a file's ids, and first tokenizes the file if they are not cached. Close `out->file` even
 * after a failure. */
moiety_status cache_open(cached_ids *out, const token_cache *cache, const input_file *source,
                         moiety_error *err);

/* Reads the examples. Their ranges are relative to the file's first id. */
moiety_status cache_read_examples(const cached_ids *cached, example *examples, moiety_error *err);

/* Removes the unfinished files of jobs that were killed. */
void cache_sweep(const char *folder);
