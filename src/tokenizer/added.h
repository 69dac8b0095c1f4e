/* Added tokens: texts that are picked out before anything else can split them. */
#pragma once

#include "base/buffer.h"
#include "tokenizer/pair_map.h"
#include "tokenizer/pattern.h"

typedef struct {
    int32_t id;
    bool single_word, strips_left, strips_right;
    bool is_split;       /* found, and then left to the later stages as ordinary text */
    size_t offset, size; /* of its text; added_put sets them */
} added_token;

/* All zero is an empty set. Put its tokens, and then index it. */
typedef struct {
    byte_buffer tokens;
    byte_buffer texts; /* each between two bytes that UTF-8 never has */
    pair_map trie; /* from a node and a byte to the next node, and 1 + the token that ends there */
    bool starts[256];
    added_token any; /* has each flag that some token has */
} added_set;

void added_put(added_set *set, added_token token, const char *text, size_t size);
moiety_status added_index(added_set *set, moiety_error *err);
void added_free(added_set *set);

/* The leftmost token from `*from` on, and the longest there, or NULL. `*from` moves past its text;
 * `*taken` also covers the white space that it takes, none of it before `floor`. */
const added_token *added_find(const added_set *set, const char *text, size_t size, size_t *from,
                              size_t floor, text_match *taken);

/* True if a cut between the two characters changes no token, and no token ends there. */
bool added_keeps_apart(const added_set *set, int32_t a, int32_t b);
