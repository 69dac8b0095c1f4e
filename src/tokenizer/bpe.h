/* The BPE model, which encodes one word (one output of the pre-tokenizer) as token ids. */
#pragma once

#include "formats/json.h"
#include "formats/tokenizer.h"
#include "tokenizer/pair_map.h"
#include "tokenizer/vocabulary.h"

typedef struct {
    vocabulary tokens;
    pair_map merges; /* `merges` maps two ids to (rank, merged id). */
    /* The keys are the pairs of characters that meet where a merge joins its two tokens. */
    pair_map merge_junctions;
    int32_t unk_id; /* `unk_id` is NO_ID if the model has no unk_token. */
    int32_t byte_fallback_ids[BYTE_VOCAB_SIZE]; /* <0x00> to <0xFF>, or NO_ID */
    /* Whether every byte has a fallback token, and no fallback token takes part in a merge. */
    bool fallback_is_context_free;
    /* Whether two tokens share an id. Each of them then merges wherever the other would. */
    bool has_duplicate_ids;
    bool fuse_unk, ignore_merges;
    /* Whether the model maps each byte of a word to its byte_level_char first. */
    bool is_byte_level;
} bpe_model;

/* Reads the `model` of a tokenizer.json. `m` must be zeroed except for `is_byte_level`. Call
 * bpe_free even after a failure. */
moiety_status bpe_read(bpe_model *m, const json_object *model, moiety_error *err);
void bpe_free(bpe_model *m);

/* One thread's buffers and its cache of the ids of recent words. A zeroed struct is ready for use.
 * The cache is valid for only one model. */
typedef struct {
    /* Indexed by a word's hash, a slot holds 1 + the word's offset in `cache`, or 0. */
    uint32_t *cache_slots;
    byte_buffer cache, byte_level_text, symbols, queue;
} bpe_scratch;
void bpe_scratch_free(bpe_scratch *scratch);

/* Appends the word's int32_t ids to `ids`, or fails if the word is too long. An allocation failure
 * sets `ids->failed`. */
moiety_status bpe_encode(const bpe_model *m, bpe_scratch *scratch, const char *word, size_t size,
                         byte_buffer *ids, moiety_error *err);

/* Whether every word keeps its ids when it is split between `a` and `b`. For a byte-level model,
 * `a` and `b` are byte-level characters. */
bool bpe_allows_boundary(const bpe_model *m, int32_t a, int32_t b);

/* Appends the byte_level_char of each byte, in UTF-8. */
void add_byte_level_chars(byte_buffer *out, const char *bytes, size_t size);

static inline void add_id(byte_buffer *ids, int32_t id)
{
    buffer_add(ids, &id, sizeof id);
}
