/* Finding added tokens in a text. */
#include "tokenizer/added.h"

#include "tokenizer/unicode.h"

static const char fence = '\xff';

void added_put(added_set *set, added_token token, const char *text, size_t size)
{
    if (size == 0) return;
    if (set->texts.size == 0) buffer_add(&set->texts, &fence, 1);
    token.offset = set->texts.size;
    token.size = size;
    buffer_add(&set->texts, text, size);
    buffer_add(&set->texts, &fence, 1);
    buffer_add(&set->tokens, &token, sizeof token);
    set->starts[(unsigned char)text[0]] = true;
    set->any.single_word |= token.single_word;
    set->any.strips_left |= token.strips_left;
    set->any.strips_right |= token.strips_right;
}

moiety_status added_index(added_set *set, moiety_error *err)
{
    if (set->texts.failed || set->tokens.failed) return FAIL_MEMORY(err);
    const moiety_status status = pair_map_init(&set->trie, set->texts.size, err);
    const added_token *tokens = (const added_token *)set->tokens.bytes;
    int32_t nodes = 0;
    for (size_t i = 0; !status && i < set->tokens.size / sizeof *tokens; i++) {
        const unsigned char *text = (const unsigned char *)set->texts.bytes + tokens[i].offset;
        int32_t node = 0;
        for (size_t at = 0; at < tokens[i].size; at++) {
            number_pair *edge = pair_map_put(&set->trie, node, text[at]);
            if (!edge->first) edge->first = ++nodes;
            if (at + 1 == tokens[i].size && !edge->second) edge->second = (int32_t)i + 1;
            node = edge->first;
        }
    }
    return status;
}

void added_free(added_set *set)
{
    buffer_free(&set->tokens);
    buffer_free(&set->texts);
    pair_map_free(&set->trie);
}

static const added_token *longest_at(const added_set *set, const char *at, const char *end)
{
    const added_token *longest = NULL;
    const number_pair *edge;
    for (int32_t node = 0; at < end && (edge = pair_map_find(&set->trie, node, (unsigned char)*at));
         at++, node = edge->first) {
        if (edge->second) longest = (const added_token *)set->tokens.bytes + edge->second - 1;
    }
    return longest;
}

static bool is_in_word(int32_t code)
{
    return code == 0x200c || code == 0x200d || set_holds(&word_characters, code);
}

const added_token *added_find(const added_set *set, const char *text, size_t size, size_t *from,
                              size_t floor, text_match *taken)
{
    const char *end = text + size;
    for (const char *at = text + *from; at < end; at++) {
        const added_token *token =
            set->starts[(unsigned char)*at] ? longest_at(set, at, end) : NULL;
        if (!token) continue;
        const char *after = at + token->size;
        const bool is_inside_word =
            token->single_word && ((at > text && is_in_word(utf8_before(at))) ||
                                   (after < end && is_in_word(utf8_at(after))));
        if (is_inside_word || token->is_split) {
            at = after - 1;
            continue;
        }
        *from = (size_t)(after - text);
        if (token->strips_left)
            at = at > text + floor ? trim_white_space(text + floor, at) : text + floor;
        /* If the token lies in white space that the last one took, that is known to reach `floor`.
         */
        if (token->strips_right)
            after = skip_white_space(*from < floor ? text + floor : after, end);
        *taken = (text_match){(size_t)(at - text), (size_t)(after - text)};
        return token;
    }
    return NULL;
}

/* A negative character stands for the edge of a token. */
static bool has_neighbours(const added_set *set, int32_t a, int32_t b)
{
    char pair[8] = {fence};
    size_t size = a < 0 ? 1 : utf8_encode(a, pair);
    pair[size] = fence;
    size += b < 0 ? 1 : utf8_encode(b, pair + size);
    return set->texts.size && memmem(set->texts.bytes, set->texts.size, pair, size);
}

bool added_keeps_apart(const added_set *set, int32_t a, int32_t b)
{
    if ((set->any.strips_left || set->any.strips_right) && is_white_space(a)) return false;
    return !has_neighbours(set, a, b) && !has_neighbours(set, a, -1) &&
           !(set->any.single_word && has_neighbours(set, -1, b));
}
