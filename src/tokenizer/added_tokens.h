/* Finds added tokens, which are extracted from a text before the pre-tokenizer can split them. */
#pragma once

#include "base/buffer.h"
#include "tokenizer/pair_map.h"
#include "tokenizer/pattern.h"

typedef struct {
    int32_t id;
    bool is_special, single_word, lstrip, rstrip;
    /* Whether a match is left in the text, as split_special_tokens does for special tokens. */
    bool is_plain_text;
    /* added_tokens_add sets these two, which locate the token in the set's `texts`. */
    size_t offset, size;
} added_token;

/* A zeroed struct is an empty set. Add all tokens, and then build the trie. */
typedef struct {
    byte_buffer tokens;
    /* Each token's text is enclosed by the byte 0xFF, which never occurs in UTF-8. */
    byte_buffer texts;
    /* The trie maps (node, byte) to (next node, 1 + index of the token that ends there or 0). */
    pair_map trie;
    bool is_first_byte[256];
    added_token any_flags; /* Each flag is set here if any token has it. */
} added_token_set;

void added_tokens_add(added_token_set *set, added_token token, const char *text, size_t size);
moiety_status added_tokens_build_trie(added_token_set *set, moiety_error *err);
void added_tokens_free(added_token_set *set);

/* Returns the leftmost-longest token at or after the offset `*from`, or NULL, and moves `*from`
 * past its text. `*match` covers the token and the white space that its lstrip and rstrip flags
 * consume. lstrip consumes nothing before the offset `lower_bound`. */
const added_token *added_tokens_find(const added_token_set *set, const char *text, size_t size,
                                     size_t *from, size_t lower_bound, text_match *match);

/* Whether a chunk boundary between the characters `a` and `b` leaves every match unchanged. It
 * returns false if a token can end at the boundary. */
bool added_tokens_allow_boundary(const added_token_set *set, int32_t a, int32_t b);
