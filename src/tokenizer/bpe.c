/* Applies BPE merges to a word: always the pair with the lowest rank, and the leftmost on a tie. */
#include "tokenizer/bpe.h"

#include "base/checksum.h"
#include "base/file.h"
#include "formats/utf8.h"

#include <stdlib.h>

enum {
    SHORT_WORD_BYTES = 30,
    MAX_CACHED_WORD_BYTES = 512,
    CACHE_SLOTS = 1 << 17,
    CACHE_BYTES = 4 << 20
};

enum { MAX_WORD_BYTES = 64 << 20, MEMORY_PER_BYTE = 48 };

/* An entry of the word cache. The ids are followed by the word's text, padded to 4 bytes. */
typedef struct {
    uint16_t size, count;
    int32_t ids[];
} cached_word;

/* A node of a list that is linked by index. A symbol that was merged into its left neighbour has
 * the id NO_ID. */
typedef struct {
    int32_t id, prev, next;
} symbol;

void add_byte_level_chars(byte_buffer *out, const char *bytes, size_t size)
{
    for (size_t i = 0; i < size; i++) utf8_add(out, byte_level_char((unsigned char)bytes[i]));
}

static void add_symbol(byte_buffer *symbols, int32_t id)
{
    const int32_t index = (int32_t)(symbols->size / sizeof(symbol));
    if (id != NO_ID) buffer_add(symbols, &(symbol){id, index - 1, index + 1}, sizeof(symbol));
}

static bool add_byte_fallback(const bpe_model *m, byte_buffer *symbols, const char *start,
                              const char *end)
{
    for (const char *at = start; at < end; at++) {
        if (m->byte_fallback_ids[(unsigned char)*at] == NO_ID) return false;
    }
    for (; start < end; start++) add_symbol(symbols, m->byte_fallback_ids[(unsigned char)*start]);
    return true;
}

/* Makes one symbol per character. As in the tokenizers library, an unknown token is emitted only at
 * the next known character, so byte fallback tokens that follow it in the text come before it. */
static void make_symbols(const bpe_model *m, byte_buffer *symbols, text_span word)
{
    int32_t pending_unk = NO_ID;
    symbols->size = 0;
    for (const char *at = word.bytes, *end = at + word.size; at < end;) {
        const char *start = at;
        utf8_next(&at);
        const int32_t id = vocabulary_find_id(&m->tokens, start, (size_t)(at - start));
        if (id == NO_ID && add_byte_fallback(m, symbols, start, at)) continue;
        if (id != NO_ID || !m->fuse_unk) add_symbol(symbols, pending_unk);
        add_symbol(symbols, id);
        pending_unk = id == NO_ID ? m->unk_id : NO_ID;
    }
    add_symbol(symbols, pending_unk);
}

/* A min-heap of merges. An item has the rank in its high 32 bits, and the index of the left symbol
 * in its low 32 bits. */
typedef struct {
    uint64_t *items;
    size_t count;
} merge_queue;

static void queue_push(merge_queue *q, uint64_t item)
{
    size_t i = q->count++;
    for (; i && q->items[(i - 1) / 2] > item; i = (i - 1) / 2) q->items[i] = q->items[(i - 1) / 2];
    q->items[i] = item;
}

static uint64_t queue_pop(merge_queue *q)
{
    const uint64_t smallest = q->items[0], moved = q->items[--q->count];
    size_t i = 0;
    for (size_t child; (child = 2 * i + 1) < q->count; i = child) {
        child += child + 1 < q->count && q->items[child + 1] < q->items[child];
        if (moved <= q->items[child]) break;
        q->items[i] = q->items[child];
    }
    q->items[i] = moved;
    return smallest;
}

static const int_pair *merge_at(const bpe_model *m, const symbol *symbols, int32_t count,
                                int32_t left)
{
    if (left < 0 || symbols[left].id == NO_ID || symbols[left].next == count) return NULL;
    return pair_map_find(&m->merges, symbols[left].id, symbols[symbols[left].next].id);
}

static void queue_merge(merge_queue *q, const int_pair *merge, int32_t left)
{
    if (merge) queue_push(q, (uint64_t)merge->first << 32 | (uint32_t)left);
}

static void merge_all(const bpe_model *m, symbol *symbols, int32_t count, merge_queue *q)
{
    for (int32_t i = 0; i < count; i++) queue_merge(q, merge_at(m, symbols, count, i), i);
    while (q->count) {
        const uint64_t item = queue_pop(q);
        const int32_t at = (int32_t)(item & INT32_MAX);
        const int_pair *merge = merge_at(m, symbols, count, at);
        if (!merge || (uint64_t)merge->first != item >> 32)
            continue; /* The item is stale: one of its symbols has been merged. */
        symbol *left = &symbols[at], *right = &symbols[left->next];
        left->id = merge->second;
        left->next = right->next;
        right->id = NO_ID;
        if (left->next < count) symbols[left->next].prev = at;
        queue_merge(q, merge_at(m, symbols, count, left->prev), left->prev);
        queue_merge(q, merge_at(m, symbols, count, at), at);
    }
}

static void encode_uncached(const bpe_model *m, bpe_scratch *scratch, text_span word,
                            byte_buffer *ids)
{
    if (m->is_byte_level) {
        scratch->byte_level_text.size = 0;
        add_byte_level_chars(&scratch->byte_level_text, word.bytes, word.size);
        word = (text_span){scratch->byte_level_text.bytes, scratch->byte_level_text.size};
        ids->failed |= scratch->byte_level_text.failed;
        if (ids->failed) return;
    }
    const int32_t word_id =
        m->ignore_merges ? vocabulary_find_id(&m->tokens, word.bytes, word.size) : NO_ID;
    if (word_id != NO_ID) {
        add_id(ids, word_id);
        return;
    }
    make_symbols(m, &scratch->symbols, word);
    symbol *symbols = (symbol *)scratch->symbols.bytes;
    const size_t count = scratch->symbols.size / sizeof *symbols;

    /* Each merge pops one item and pushes at most two, so the queue needs 2 * count items. */
    ids->failed |=
        scratch->symbols.failed || !buffer_reserve(&scratch->queue, 2 * count * sizeof(uint64_t));
    if (ids->failed) return;
    merge_all(m, symbols, (int32_t)count, &(merge_queue){(uint64_t *)scratch->queue.bytes});
    for (int32_t i = 0; i < (int32_t)count; i = symbols[i].next) add_id(ids, symbols[i].id);
}

/* A full cache is cleared completely. */
static void cache_word(bpe_scratch *scratch, uint32_t *slot, text_span word, text_span ids)
{
    byte_buffer *cache = &scratch->cache;
    const size_t size = sizeof(cached_word) + ids.size + (word.size + 3) / 4 * 4;
    if (cache->size + size > CACHE_BYTES) {
        memset(scratch->cache_slots, 0, CACHE_SLOTS * sizeof *scratch->cache_slots);
        cache->size = 0;
    }
    if (!buffer_reserve(cache, size)) return;
    cached_word *cached = (cached_word *)(cache->bytes + cache->size);
    *cached = (cached_word){(uint16_t)word.size, (uint16_t)(ids.size / sizeof(int32_t))};
    memcpy(cached->ids, ids.bytes, ids.size);
    memcpy(cached->ids + cached->count, word.bytes, word.size);
    *slot = (uint32_t)cache->size + 1;
    cache->size += size;
}

static moiety_status check_length(size_t size, moiety_error *err)
{
#define LONG_WORD_HINT "break it up with spaces or into records"
    if (size > MAX_WORD_BYTES)
        return REFUSE(err, "a word is longer than the limit of %d MiB; " LONG_WORD_HINT,
                      MAX_WORD_BYTES >> 20);
    return require_room("a word", (double)size * MEMORY_PER_BYTE, LONG_WORD_HINT, err);
}

static moiety_status encode_word(const bpe_model *m, bpe_scratch *scratch, text_span word,
                                 byte_buffer *ids, moiety_error *err)
{
    uint32_t *slot =
        scratch->cache_slots && word.size <= MAX_CACHED_WORD_BYTES
            ? &scratch->cache_slots[checksum_of(word.bytes, word.size, 0) % CACHE_SLOTS]
            : NULL;
    const cached_word *cached =
        slot && *slot ? (const cached_word *)(scratch->cache.bytes + *slot - 1) : NULL;
    if (cached && cached->size == word.size &&
        memcmp(cached->ids + cached->count, word.bytes, word.size) == 0) {
        for (int i = 0; i < cached->count; i++) add_id(ids, cached->ids[i]);
        return MOIETY_OK;
    }
    if (!slot && check_length(word.size, err)) return MOIETY_BAD_INPUT;
    const size_t start = ids->size;
    encode_uncached(m, scratch, word, ids);
    if (slot && ids->size > start && !ids->failed)
        cache_word(scratch, slot, word, (text_span){ids->bytes + start, ids->size - start});
    return MOIETY_OK;
}

static bool is_token(const bpe_model *m, int32_t code)
{
    char text[4];
    return vocabulary_find_id(&m->tokens, text, utf8_encode(code, text)) != NO_ID;
}

/* A token can span the boundary only through a merge whose two tokens meet at `a` and `b`. */
bool bpe_allows_boundary(const bpe_model *m, int32_t a, int32_t b)
{
    return !m->ignore_merges && !m->has_duplicate_ids &&
           !pair_map_find(&m->merge_junctions, a, b) &&
           (m->fallback_is_context_free || (is_token(m, a) && is_token(m, b)));
}

/* Without a pre-tokenizer, the word is the whole text. A long word is therefore split wherever no
 * merge can apply, which gives short pieces that the cache can hold. */
moiety_status bpe_encode(const bpe_model *m, bpe_scratch *scratch, const char *word, size_t size,
                         byte_buffer *ids, moiety_error *err)
{
    if (!scratch->cache_slots)
        scratch->cache_slots = calloc(CACHE_SLOTS, sizeof *scratch->cache_slots);
    const char *start = word, *end = word + size;
    if (size > SHORT_WORD_BYTES && !m->is_byte_level) {
        const char *at = word;
        for (int32_t a = utf8_next(&at), b; at < end; a = b) {
            const char *boundary = at;
            b = utf8_next(&at);
            if (!bpe_allows_boundary(m, a, b)) continue;
            if (encode_word(m, scratch, (text_span){start, (size_t)(boundary - start)}, ids, err))
                return MOIETY_BAD_INPUT;
            start = boundary;
        }
    }
    return encode_word(m, scratch, (text_span){start, (size_t)(end - start)}, ids, err);
}

void bpe_scratch_free(bpe_scratch *scratch)
{
    free(scratch->cache_slots);
    buffer_free(&scratch->cache);
    buffer_free(&scratch->byte_level_text);
    buffer_free(&scratch->symbols);
    buffer_free(&scratch->queue);
}
