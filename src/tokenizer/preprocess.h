/* Preprocessing turns a text into the words that the BPE model encodes.
 *
 * Added-token extraction, the normalizers and the pre-tokenizers form one list of steps. Each step
 * rewrites or splits a piece of text, and passes the results to the next step. */
#pragma once

#include "tokenizer/added_tokens.h"
#include "tokenizer/bpe.h"
#include "tokenizer/unicode_normalizers.h"

typedef enum {
    PREPROCESS_ADDED_TOKENS,
    PREPROCESS_UNICODE,
    PREPROCESS_STRIP,
    PREPROCESS_PREPEND,
    PREPROCESS_REPLACE,
    PREPROCESS_BYTE_LEVEL, /* This step maps each byte to its byte_level_char. */
    PREPROCESS_SPLIT,
} preprocess_kind;

/* What a Split step does with a delimiter, as SplitDelimiterBehavior in the tokenizers library. */
typedef enum {
    SPLIT_ISOLATED,
    SPLIT_REMOVED,
    SPLIT_MERGED_WITH_PREVIOUS,
    SPLIT_MERGED_WITH_NEXT,
    SPLIT_CONTIGUOUS,
} split_behavior;

typedef struct {
    preprocess_kind kind;
    const added_token_set *added_tokens;
    unicode_normalizer normalizer;
    bool strip_left, strip_right;
    text_span content; /* This borrowed text is prepended to a piece, or replaces each match. */
    bool skip_if_present, only_at_text_start; /* the conditions of a Prepend step */
    text_pattern *pattern;
    split_behavior behavior;
    bool invert; /* If it is set, the text between the matches is the delimiter. */
} preprocess_step;

enum { MAX_TOKENIZER_STEPS = 48 };

typedef struct {
    preprocess_step steps[MAX_TOKENIZER_STEPS];
    int count;
} preprocess_list;

/* These append steps to the list. The steps borrow strings from `component`. */
moiety_status preprocess_read_normalizer(preprocess_list *list, const json_object *component,
                                         moiety_error *err);
moiety_status preprocess_read_pre_tokenizer(preprocess_list *list, const json_object *component,
                                            moiety_error *err);
moiety_status preprocess_add_step(preprocess_list *list, preprocess_step step, moiety_error *err);
void preprocess_list_free(preprocess_list *list);

typedef struct {
    const char *text;
    size_t size;
    /* This many leading bytes derive from the first character of the original text. The
     * Metaspace scheme "first" prepends only to a piece that has such bytes. */
    size_t first_char_bytes;
    /* A piece that starts at a chunk boundary continues the previous chunk's last piece for this
     * many initial steps. Those steps neither prepend to it nor strip its
     * start. */
    int continued_steps;
} text_piece;

/* Returns the piece for a complete text, which continues no earlier chunk. */
text_piece piece_from_text(const char *text, size_t size);

typedef struct {
    uint32_t begin, end;
} byte_span;

/* An added token that was found in a text before any step rewrote it. */
typedef struct {
    byte_span match; /* the token, with the white space that it consumes */
    size_t id_end;   /* the size of the output after the token's id */
} found_token;

/* What a caller states and learns about the added tokens in one text. */
typedef struct {
    text_span text;
    const byte_span *quoted; /* These ascending spans yield no special token. */
    size_t quoted_count;
    byte_buffer *found; /* It receives a found_token for each token, unless it is NULL. */
} token_watch;

/* One thread's buffers and error state for encoding. */
typedef struct {
    matcher *matcher;
    byte_buffer rewritten[MAX_TOKENIZER_STEPS];
    bpe_scratch bpe;
    int64_t growth_left; /* The steps may still add this many bytes to the current text. */
    token_watch watch;   /* It is zeroed unless a conversation is being encoded. */
    moiety_status status;
    moiety_error error;
} encode_scratch;

encode_scratch *encode_scratch_new(void); /* encode_scratch_new returns NULL if allocation fails. */
void encode_scratch_free(encode_scratch *scratch);

/* Returns the error since the last reset, if any: an exceeded limit, or an allocation failure in a
 * search or in `out`. */
moiety_status encode_scratch_status(const encode_scratch *scratch, const byte_buffer *out,
                                    moiety_error *err);
void encode_scratch_reset(encode_scratch *scratch);

/* Runs the steps on a piece, and appends the ids of the resulting words to `out`. If `model` is
 * NULL, appends the text of the words instead. */
void preprocess_and_encode(const preprocess_list *list, const bpe_model *model,
                           encode_scratch *scratch, text_piece piece, byte_buffer *out);

/* Returns how many bytes all steps of a tokenizer together may add to a text of this size. */
size_t max_text_growth(size_t size);
moiety_status refuse_text_growth(moiety_error *err);

/* Appends the piece to `out` with each match replaced by `content`, but stops once `out` exceeds
 * `max_size` bytes. Returns the `first_char_bytes` of the appended text. */
size_t add_replaced(byte_buffer *out, size_t max_size, const text_pattern *pattern, matcher *m,
                    text_span content, text_piece piece);

/* An offset at which a text can be divided into chunks without changing its ids. */
typedef struct {
    size_t offset;
    int continued_steps; /* `continued_steps` is the value for the text_piece that starts at the
                            boundary. */
} chunk_boundary;

/* Returns the first boundary at or after the offset `from`, which must be positive. Returns a
 * zeroed struct if there is none. */
chunk_boundary find_chunk_boundary(const preprocess_list *list, const bpe_model *model, matcher *m,
                                   const char *text, size_t size, size_t from);
