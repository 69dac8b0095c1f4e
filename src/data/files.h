/* From data files of any kind to a corpus. Ids are mapped where they lie, and so is text under the
 * `bytes` tokenizer; all else goes through the cache. */
#pragma once

#include "base/progress.h"
#include "data/corpus.h"
#include "formats/tokenizer.h"

/* What the ids in a .bin file can be. A type is its place in this list. */
#define RAW_TYPES "none, uint8, uint16, uint32, uint64, int8, int16, int32, int64"
int raw_type_named(const char *name); /* -1 for an unknown one */

typedef struct {
    const tokenizer *tokenizer;
    int64_t vocab;
    int64_t end_id; /* the model's, for a tokenizer that names none; or -1 */
    int raw_type;
    const char *raw_type_mend; /* how a user states it */
    const char *cache;         /* a folder; NULL: none */
    int threads;
    progress_counter *progress; /* in bytes that are tokenized; or NULL */
    text_list *notes;           /* hears what was tokenized; or NULL */
} data_rules;

/* Opens every file that the paths or globs name, and checks its ids against the vocabulary.
 * Close `c` even after a failure. */
moiety_status corpus_open(corpus *c, const text_list *patterns, const data_rules *rules,
                          moiety_error *err);

/* The same for a list of files. With no `c`, it only fills the cache. */
moiety_status corpus_open_files(corpus *c, const text_list *paths, const data_rules *rules,
                                moiety_error *err);
void corpus_close(corpus *c);
