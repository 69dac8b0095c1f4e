/* Adding tokens in the order in which transformers 5 does, since that decides their ids. */
#include "tokenizer/listed.h"

#include "tokenizer/parts.h"

#include <stdio.h>
#include <stdlib.h>

#define TOKEN_OPTIONS "id:i content:S single_word:b lstrip:b rstrip:b normalized:b special:b"

typedef struct {
    const json_t *vocab;
    json_t *tokens; /* by their content, in the order in which they were first added */
    json_t *named;  /* the special tokens that have a key, by their content */
    json_int_t next_id;
    moiety_status status;
    moiety_error *err;
} token_list;

short_text id_key(long long id)
{
    short_text key;
    snprintf(key.text, sizeof key.text, "%lld", id);
    return key;
}

json_t *find_by_content(const json_t *object, const json_t *token)
{
    const text_span text = json_span(token_content(token));
    return text.size ? json_object_getn(object, text.bytes, text.size) : NULL;
}

void put_by_content(json_t *object, json_t *token, moiety_status *status, moiety_error *err)
{
    const text_span text = json_span(token_content(token));
    if (!*status && text.size && json_object_setn_nocheck(object, text.bytes, text.size, token))
        *status = FAIL_MEMORY(err);
}

/* U+0000 can be the end token of `bytes`, and is ZERO_IN_KEY in a vocabulary. */
static const json_t *id_in_vocabulary(const token_list *l, const json_t *token)
{
    const text_span text = json_span(token_content(token));
    return text.size == 1 && !*text.bytes ? json_object_get(l->vocab, ZERO_IN_KEY)
                                          : find_by_content(l->vocab, token);
}

/* The library takes no notice of the ids in the files. A token has its id in the model's
 * vocabulary, or else the next after the count of those. One that is added again keeps its id and
 * stays special, and takes the other new flags. */
static void add_token(token_list *l, const json_t *token, bool special)
{
    if (l->status || json_string_length(token_content(token)) == 0) return;
    const json_t *earlier = find_by_content(l->tokens, token);
    const json_t *id = earlier ? json_object_get(earlier, "id") : id_in_vocabulary(l, token);
    special |= json_is_string(token) || part_flag(token, "special", false);
    json_t *full = json_pack(
        "{s:I, s:O, s:b, s:b, s:b, s:b, s:b}", "id", id ? json_integer_value(id) : l->next_id++,
        "content", token_content(token), "single_word", part_flag(token, "single_word", false),
        "lstrip", part_flag(token, "lstrip", false), "rstrip", part_flag(token, "rstrip", false),
        "normalized", part_flag(token, "normalized", !special), "special",
        special || part_flag(earlier, "special", false));
    if (!full) l->status = FAIL_MEMORY(l->err);
    put_by_content(l->tokens, full, &l->status, l->err);
    json_decref(full);
}

typedef struct {
    long long id;
    size_t place;
    const json_t *token;
} listed_token;

static int lowest_id_first(const void *left, const void *right)
{
    const listed_token *a = left, *b = right;
    if (a->id != b->id) return a->id < b->id ? -1 : 1;
    return a->place < b->place ? -1 : 1;
}

/* `listed` has tokens by their ids, as added_tokens_decoder does. Those that have a key, such as
 * the eos_token, become special. */
static void add_listed(token_list *l, json_t *listed)
{
    listed_token *new = calloc(json_object_size(listed) + 1, sizeof *new);
    if (!new) {
        l->status = FAIL_MEMORY(l->err);
        return;
    }
    size_t count = 0;
    const char *id;
    const json_t *token;
    json_object_foreach (listed, id, token) {
        new[count] = (listed_token){strtoll(id, NULL, 10), count, token};
        count++;
    }
    qsort(new, count, sizeof *new, lowest_id_first);
    for (size_t i = 0; i < count; i++)
        add_token(l, new[i].token, find_by_content(l->named, new[i].token));
    free(new);
}

/* `missing` has the special tokens that were no added tokens, each as it was first named. */
static void add_if_missing(token_list *l, json_t *missing, json_t *token)
{
    const json_t *first = find_by_content(missing, token);
    if (first ? json_equal(first, token) : find_by_content(l->tokens, token) != NULL) return;
    if (!first) put_by_content(missing, token, &l->status, l->err);
    add_token(l, token, find_by_content(l->named, token));
}

static void add_special_tokens(token_list *l, const tokenizer_setup *s)
{
    json_t *missing = json_object(), *token;
    const char *key;
    size_t i;
    json_object_foreach (s->named, key, token) add_if_missing(l, missing, token);
    json_array_foreach (s->extras, i, token) add_if_missing(l, missing, token);
    json_decref(missing);
    if (!s->class->resets_special_tokens) return;
    json_object_foreach (s->named, key, token) add_token(l, token_content(token), true);
    json_array_foreach (s->extras, i, token) add_token(l, token_content(token), true);
}

/* Without added_tokens_decoder, the list is that of added_tokens.json with the file's own tokens.
 * A class that builds its own pipeline starts with no added tokens. */
static void add_all(token_list *l, json_t *own, const tokenizer_setup *s)
{
    json_t *decoder = json_object_get(s->config, "added_tokens_decoder"), *token;
    json_t *listed = decoder ? json_incref(decoder) : json_shallow_copy(s->listed);
    if (!listed) l->status = FAIL_MEMORY(l->err);
    for (size_t i = 0; !l->status && i < json_array_size(own); i++) {
        token = json_array_get(own, i);
        if ((l->status = part_check_options(token, TOKEN_OPTIONS, l->err)))
            error_prefix(l->err, TOKENIZER_JSON ": added_tokens");
        if (!s->class->pipeline) add_token(l, token, false);
        if (!decoder)
            json_put(listed, id_key(json_integer_value(json_object_get(token, "id"))).text,
                     json_incref(token), &l->status, l->err);
    }
    const char *key;
    json_object_foreach (s->named, key, token) put_by_content(l->named, token, &l->status, l->err);
    if (!l->status) add_listed(l, listed);
    json_decref(listed);
    add_special_tokens(l, s);
}

moiety_status complete_added_tokens(json_t *file, const tokenizer_setup *s, moiety_error *err)
{
    json_t *own = json_object_get(file, "added_tokens");
    if (own && !json_is_null(own) && !json_is_array(own)) return MOIETY_OK; /* refused later */
    const json_t *vocab = json_object_get(json_object_get(file, "model"), "vocab");
    token_list l = {.vocab = vocab,
                    .tokens = json_object(),
                    .named = json_object(),
                    .next_id = (json_int_t)json_object_size(vocab),
                    .err = err};
    add_all(&l, own, s);
    json_t *list = json_array();
    for (void *at = json_object_iter(l.tokens); at; at = json_object_iter_next(l.tokens, at))
        json_append(list, json_incref(json_object_iter_value(at)), &l.status, err);
    json_put(file, "added_tokens", list, &l.status, err);
    json_decref(l.tokens);
    json_decref(l.named);
    return l.status;
}
