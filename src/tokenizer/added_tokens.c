/* Finds added tokens in a text with a trie over their bytes. */
#include "tokenizer/added_tokens.h"

#include "tokenizer/unicode.h"

static const char separator = '\xff';

void added_tokens_add(added_token_set *set, added_token token, const char *text, size_t size)
{
    if (size == 0) return;
    if (set->texts.size == 0) buffer_add(&set->texts, &separator, 1);
    token.offset = set->texts.size;
    token.size = size;
    buffer_add(&set->texts, text, size);
    buffer_add(&set->texts, &separator, 1);
    buffer_add(&set->tokens, &token, sizeof token);
    set->is_first_byte[(unsigned char)text[0]] = true;
    set->any_flags.single_word |= token.single_word;
    set->any_flags.lstrip |= token.lstrip;
    set->any_flags.rstrip |= token.rstrip;
}

moiety_status added_tokens_build_trie(added_token_set *set, moiety_error *err)
{
    if (set->texts.failed || set->tokens.failed) return FAIL_MEMORY(err);
    const moiety_status status = pair_map_init(&set->trie, set->texts.size, err);
    const added_token *tokens = (const added_token *)set->tokens.bytes;
    int32_t nodes = 0;
    for (size_t i = 0; !status && i < set->tokens.size / sizeof *tokens; i++) {
        const unsigned char *text = (const unsigned char *)set->texts.bytes + tokens[i].offset;
        int32_t node = 0;
        for (size_t at = 0; at < tokens[i].size; at++) {
            int_pair *edge = pair_map_put(&set->trie, node, text[at]);
            if (!edge->first) edge->first = ++nodes;
            if (at + 1 == tokens[i].size && !edge->second) edge->second = (int32_t)i + 1;
            node = edge->first;
        }
    }
    return status;
}

void added_tokens_free(added_token_set *set)
{
    buffer_free(&set->tokens);
    buffer_free(&set->texts);
    pair_map_free(&set->trie);
}

static const added_token *longest_at(const added_token_set *set, const char *at, const char *end)
{
    const added_token *longest = NULL;
    const int_pair *edge;
    for (int32_t node = 0; at < end && (edge = pair_map_find(&set->trie, node, (unsigned char)*at));
         at++, node = edge->first) {
        if (edge->second) longest = (const added_token *)set->tokens.bytes + edge->second - 1;
    }
    return longest;
}

static bool is_word_character(int32_t code)
{
    return code == 0x200c || code == 0x200d || character_set_contains(&word_characters, code);
}

const added_token *added_tokens_find(const added_token_set *set, const char *text, size_t size,
                                     size_t *from, size_t lower_bound, text_match *match)
{
    const char *end = text + size;
    for (const char *at = text + *from; at < end; at++) {
        const added_token *token =
            set->is_first_byte[(unsigned char)*at] ? longest_at(set, at, end) : NULL;
        if (!token) continue;
        const char *after = at + token->size;
        const bool is_inside_word =
            token->single_word && ((at > text && is_word_character(utf8_before(at))) ||
                                   (after < end && is_word_character(utf8_at(after))));
        if (is_inside_word || token->is_plain_text) {
            at = after - 1;
            continue;
        }
        *from = (size_t)(after - text);
        if (token->lstrip)
            at = at > text + lower_bound ? trim_white_space(text + lower_bound, at)
                                         : text + lower_bound;
        /* If this token is inside white space that the previous token consumed, that white space is
         * known to reach `lower_bound` and is not scanned again. */
        if (token->rstrip)
            after = skip_white_space(*from < lower_bound ? text + lower_bound : after, end);
        *match = (text_match){(size_t)(at - text), (size_t)(after - text)};
        return token;
    }
    return NULL;
}

/* Whether `b` follows `a` in some token. A negative value stands for the token's start or end. */
static bool some_token_has_pair(const added_token_set *set, int32_t a, int32_t b)
{
    char pair[8] = {separator};
    size_t size = a < 0 ? 1 : utf8_encode(a, pair);
    pair[size] = separator;
    size += b < 0 ? 1 : utf8_encode(b, pair + size);
    return set->texts.size && memmem(set->texts.bytes, set->texts.size, pair, size);
}

bool added_tokens_allow_boundary(const added_token_set *set, int32_t a, int32_t b)
{
    if ((set->any_flags.lstrip || set->any_flags.rstrip) && is_white_space(a)) return false;
    return !some_token_has_pair(set, a, b) && !some_token_has_pair(set, a, -1) &&
           !(set->any_flags.single_word && some_token_has_pair(set, -1, b));
}
