/* Byte-pair encoding: from one word to its ids. */
#pragma once

#include "formats/json.h"
#include "formats/tokenizer.h"
#include "tokenizer/pair_map.h"
#include "tokenizer/vocabulary.h"

typedef struct {
    vocabulary tokens;
    pair_map merges;            /* from two ids to their rank and the id that they make */
    pair_map joints;            /* the two characters that meet in each merge */
    int32_t unknown;            /* or NO_ID */
    int32_t fallback[BYTE_IDS]; /* of <0x00> to <0xFF>, or NO_ID */
    bool fallback_is_inert;     /* every byte has such a token, and none of them merges */
    bool shares_ids;            /* two tokens have one id, and so merge wherever either would */
    bool fuse_unknown, ignore_merges;
    bool spells_bytes; /* each byte of a word stands for its byte_spelling */
} bpe_model;

/* Reads the `model` of a tokenizer.json into one that is all zero but for `spells_bytes`. Free it
 * even after a failure. */
moiety_status bpe_read(bpe_model *m, const json_object *model, moiety_error *err);
void bpe_free(bpe_model *m);

/* One thread's memory, with the ids of recent words. All zero is a new one, for one model. */
typedef struct {
    uint32_t *slots; /* by a word's hash: one more than its offset in `words`, or 0 */
    byte_buffer words, spelled, symbols, queue;
} bpe_memory;
void bpe_memory_free(bpe_memory *memory);

/* Adds int32_t ids, or refuses a word that is too long. A lack of memory shows in `ids->failed`. */
moiety_status bpe_encode(const bpe_model *m, bpe_memory *memory, const char *word, size_t size,
                         byte_buffer *ids, moiety_error *err);

/* True if any word has the same ids when it is cut between these two of the model's characters. */
bool bpe_keeps_apart(const bpe_model *m, int32_t a, int32_t b);

void add_byte_spellings(byte_buffer *out, const char *bytes, size_t size);

static inline void add_id(byte_buffer *ids, int32_t id)
{
    buffer_add(ids, &id, sizeof id);
}
