/* Loading data files into a corpus. Token files are memory-mapped, and so is text under the `bytes`
 * tokenizer. All other files are tokenized into the cache. */
#pragma once

#include "base/progress.h"
#include "data/corpus.h"
#include "formats/token_file.h"
#include "formats/tokenizer.h"

typedef struct {
    const tokenizer *tokenizer;
    int64_t vocab;
    int64_t end_id; /* the model's EOS id, used if the tokenizer names none; or -1 */
    int raw_type;
    const char *raw_type_hint; /* for messages: how the user sets the type */
    const char *cache;         /* the cache folder, or NULL */
    int threads;
    progress_counter *progress; /* counts the bytes tokenized; may be NULL */
    text_list *notes;           /* receives notes on what was tokenized; may be NULL */
} data_rules;

/* Opens every file that the paths or globs name, and checks its ids against the vocabulary.
 * Close `c` even after a failure. */
moiety_status corpus_open(corpus *c, const text_list *patterns, const data_rules *rules,
                          moiety_error *err);

/* Like corpus_open, for paths that are already expanded. If `c` is NULL, it only fills the
 * cache. */
moiety_status corpus_open_files(corpus *c, const text_list *paths, const data_rules *rules,
                                moiety_error *err);
void corpus_close(corpus *c);
