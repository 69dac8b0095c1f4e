/* Merging a word's symbols: always the pair of lowest rank, and of those the leftmost. */
#include "tokenizer/bpe.h"

#include "base/checksum.h"
#include "base/file.h"
#include "formats/utf8.h"

#include <stdlib.h>

enum { SHORT_WORD = 30, LONGEST_REMEMBERED = 512, WORD_SLOTS = 1 << 17, WORD_STORE = 4 << 20 };

enum { LONGEST_WORD = 64 << 20, MEMORY_A_BYTE = 48 };

/* Its ids are followed by its text, and by padding. */
typedef struct {
    uint16_t size, count;
    int32_t ids[];
} remembered_word;

/* In a list, linked by index. One that has been merged into its left neighbour has no id. */
typedef struct {
    int32_t id, before, after;
} symbol;

void add_byte_spellings(byte_buffer *out, const char *bytes, size_t size)
{
    for (size_t i = 0; i < size; i++) utf8_add(out, byte_spelling((unsigned char)bytes[i]));
}

static void add_symbol(byte_buffer *symbols, int32_t id)
{
    const int32_t index = (int32_t)(symbols->size / sizeof(symbol));
    if (id != NO_ID) buffer_add(symbols, &(symbol){id, index - 1, index + 1}, sizeof(symbol));
}

static bool add_fallback(const bpe_model *m, byte_buffer *symbols, const char *start,
                         const char *end)
{
    for (const char *at = start; at < end; at++) {
        if (m->fallback[(unsigned char)*at] == NO_ID) return false;
    }
    for (; start < end; start++) add_symbol(symbols, m->fallback[(unsigned char)*start]);
    return true;
}

/* As in the library, an unknown token waits for the next known character, and so lets the bytes of
 * a fallback overtake it. */
static void make_symbols(const bpe_model *m, byte_buffer *symbols, text_span word)
{
    int32_t waiting = NO_ID;
    symbols->size = 0;
    for (const char *at = word.bytes, *end = at + word.size; at < end;) {
        const char *start = at;
        utf8_next(&at);
        const int32_t id = vocabulary_id(&m->tokens, start, (size_t)(at - start));
        if (id == NO_ID && add_fallback(m, symbols, start, at)) continue;
        if (id != NO_ID || !m->fuse_unknown) add_symbol(symbols, waiting);
        add_symbol(symbols, id);
        waiting = id == NO_ID ? m->unknown : NO_ID;
    }
    add_symbol(symbols, waiting);
}

/* A binary heap of merges, each its rank above the index of its left symbol. */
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
    const uint64_t least = q->items[0], moved = q->items[--q->count];
    size_t i = 0;
    for (size_t child; (child = 2 * i + 1) < q->count; i = child) {
        child += child + 1 < q->count && q->items[child + 1] < q->items[child];
        if (moved <= q->items[child]) break;
        q->items[i] = q->items[child];
    }
    q->items[i] = moved;
    return least;
}

static const number_pair *merge_at(const bpe_model *m, const symbol *symbols, int32_t count,
                                   int32_t left)
{
    if (left < 0 || symbols[left].id == NO_ID || symbols[left].after == count) return NULL;
    return pair_map_find(&m->merges, symbols[left].id, symbols[symbols[left].after].id);
}

static void offer(merge_queue *q, const number_pair *merge, int32_t left)
{
    if (merge) queue_push(q, (uint64_t)merge->first << 32 | (uint32_t)left);
}

static void merge_all(const bpe_model *m, symbol *symbols, int32_t count, merge_queue *q)
{
    for (int32_t i = 0; i < count; i++) offer(q, merge_at(m, symbols, count, i), i);
    while (q->count) {
        const uint64_t item = queue_pop(q);
        const int32_t at = (int32_t)(item & INT32_MAX);
        const number_pair *merge = merge_at(m, symbols, count, at);
        if (!merge || (uint64_t)merge->first != item >> 32)
            continue; /* one of the two has changed */
        symbol *left = &symbols[at], *right = &symbols[left->after];
        left->id = merge->second;
        left->after = right->after;
        right->id = NO_ID;
        if (left->after < count) symbols[left->after].before = at;
        offer(q, merge_at(m, symbols, count, left->before), left->before);
        offer(q, merge_at(m, symbols, count, at), at);
    }
}

static void encode_afresh(const bpe_model *m, bpe_memory *memory, text_span word, byte_buffer *ids)
{
    if (m->spells_bytes) {
        memory->spelled.size = 0;
        add_byte_spellings(&memory->spelled, word.bytes, word.size);
        word = (text_span){memory->spelled.bytes, memory->spelled.size};
        ids->failed |= memory->spelled.failed;
        if (ids->failed) return;
    }
    const int32_t whole =
        m->ignore_merges ? vocabulary_id(&m->tokens, word.bytes, word.size) : NO_ID;
    if (whole != NO_ID) {
        add_id(ids, whole);
        return;
    }
    make_symbols(m, &memory->symbols, word);
    symbol *symbols = (symbol *)memory->symbols.bytes;
    const size_t count = memory->symbols.size / sizeof *symbols;

    /* Each merge takes one item from the queue, and adds at most two. */
    ids->failed |=
        memory->symbols.failed || !buffer_reserve(&memory->queue, 2 * count * sizeof(uint64_t));
    if (ids->failed) return;
    merge_all(m, symbols, (int32_t)count, &(merge_queue){(uint64_t *)memory->queue.bytes});
    for (int32_t i = 0; i < (int32_t)count; i = symbols[i].after) add_id(ids, symbols[i].id);
}

/* When the store is full, all is forgotten. */
static void remember(bpe_memory *memory, uint32_t *slot, text_span word, text_span ids)
{
    byte_buffer *flat_buffer = &memory->words;
    const size_t size = sizeof(remembered_word) + ids.size + (word.size + 3) / 4 * 4;
    if (flat_buffer->size + size > WORD_STORE) {
        memset(memory->slots, 0, WORD_SLOTS * sizeof *memory->slots);
        flat_buffer->size = 0;
    }
    if (!buffer_reserve(flat_buffer, size)) return;
    remembered_word *known = (remembered_word *)(flat_buffer->bytes + flat_buffer->size);
    *known = (remembered_word){(uint16_t)word.size, (uint16_t)(ids.size / sizeof(int32_t))};
    memcpy(known->ids, ids.bytes, ids.size);
    memcpy(known->ids + known->count, word.bytes, word.size);
    *slot = (uint32_t)flat_buffer->size + 1;
    flat_buffer->size += size;
}

static moiety_status check_length(size_t size, moiety_error *err)
{
#define BREAK_IT_UP "break it up with spaces or into records"
    if (size > LONGEST_WORD)
        return REFUSE(err, "a word is longer than the limit of %d MiB; " BREAK_IT_UP,
                      LONGEST_WORD >> 20);
    return require_room("a word", (double)size * MEMORY_A_BYTE, BREAK_IT_UP, err);
}

static moiety_status encode_word(const bpe_model *m, bpe_memory *memory, text_span word,
                                 byte_buffer *ids, moiety_error *err)
{
    uint32_t *slot = memory->slots && word.size <= LONGEST_REMEMBERED
                         ? &memory->slots[checksum_of(word.bytes, word.size, 0) % WORD_SLOTS]
                         : NULL;
    const remembered_word *known =
        slot && *slot ? (const remembered_word *)(memory->words.bytes + *slot - 1) : NULL;
    if (known && known->size == word.size &&
        memcmp(known->ids + known->count, word.bytes, word.size) == 0) {
        for (int i = 0; i < known->count; i++) add_id(ids, known->ids[i]);
        return MOIETY_OK;
    }
    if (!slot && check_length(word.size, err)) return MOIETY_BAD_INPUT;
    const size_t start = ids->size;
    encode_afresh(m, memory, word, ids);
    if (slot && ids->size > start && !ids->failed)
        remember(memory, slot, word, (text_span){ids->bytes + start, ids->size - start});
    return MOIETY_OK;
}

static bool is_token(const bpe_model *m, int32_t code)
{
    char text[4];
    return vocabulary_id(&m->tokens, text, utf8_encode(code, text)) != NO_ID;
}

/* A token that spans the cut was made by a merge whose halves meet there. */
bool bpe_keeps_apart(const bpe_model *m, int32_t a, int32_t b)
{
    return !m->ignore_merges && !m->shares_ids && !pair_map_find(&m->joints, a, b) &&
           (m->fallback_is_inert || (is_token(m, a) && is_token(m, b)));
}

/* Without a pre-tokeniser a word is a whole text. Its parts are few enough to remember. */
moiety_status bpe_encode(const bpe_model *m, bpe_memory *memory, const char *word, size_t size,
                         byte_buffer *ids, moiety_error *err)
{
    if (!memory->slots) memory->slots = calloc(WORD_SLOTS, sizeof *memory->slots);
    const char *start = word, *end = word + size;
    if (size > SHORT_WORD && !m->spells_bytes) {
        const char *at = word;
        for (int32_t a = utf8_next(&at), b; at < end; a = b) {
            const char *cut = at;
            b = utf8_next(&at);
            if (!bpe_keeps_apart(m, a, b)) continue;
            if (encode_word(m, memory, (text_span){start, (size_t)(cut - start)}, ids, err))
                return MOIETY_BAD_INPUT;
            start = cut;
        }
    }
    return encode_word(m, memory, (text_span){start, (size_t)(end - start)}, ids, err);
}

void bpe_memory_free(bpe_memory *memory)
{
    free(memory->slots);
    buffer_free(&memory->words);
    buffer_free(&memory->spelled);
    buffer_free(&memory->symbols);
    buffer_free(&memory->queue);
}
