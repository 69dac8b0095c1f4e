/* Adding tokens in the order in which transformers 5 does, since that decides their ids. */
#include "tokenizer/listed.h"

#include "tokenizer/parts.h"

#include <stdio.h>
#include <stdlib.h>

#define TOKEN_OPTIONS "id:i content:S single_word:b lstrip:b rstrip:b normalized:b special:b"

typedef struct {
    const json_object *vocab;
    json_object *tokens; /* by their content, in the order in which they were first added */
    json_object *named;  /* the special tokens that have a key, by their content */
    int64_t next_id;
    moiety_status status;
    moiety_error *err;
} token_list;

short_text id_key(long long id)
{
    short_text key;
    snprintf(key.text, sizeof key.text, "%lld", id);
    return key;
}

/* A token's content as a key, in which U+0000 is JSON_KEY_NUL. A content that needs `spelled` and
 * does not fit is cut, but is far past the limit for an added token. */
enum { SPELLED_BYTES = 8 << 10 };
static const char *content_key(const json_object *token, char spelled[SPELLED_BYTES])
{
    const text_span text = json_span(token_content(token));
    if (text.size == 0) return NULL;
    if (strlen(text.bytes) == text.size) return text.bytes;
    char *to = spelled;
    for (size_t i = 0; i < text.size && to + sizeof JSON_KEY_NUL < spelled + SPELLED_BYTES; i++)
        to = stpcpy(to, text.bytes[i] ? (char[]){text.bytes[i], 0} : JSON_KEY_NUL);
    return spelled;
}

json_object *find_by_content(const json_object *object, const json_object *token)
{
    char spelled[SPELLED_BYTES];
    const char *key = content_key(token, spelled);
    return key ? json_object_object_get(object, key) : NULL;
}

void put_by_content(json_object *object, json_object *token)
{
    char spelled[SPELLED_BYTES];
    const char *key = content_key(token, spelled);
    if (key) json_object_object_add(object, key, json_object_get(token));
}

/* The library takes no notice of the ids in the files. A token has its id in the model's
 * vocabulary, or else the next after the count of those. One that is added again keeps its id and
 * stays special, and takes the other new flags. */
static void add_token(token_list *l, const json_object *token, bool special)
{
    if (l->status || json_span(token_content(token)).size == 0) return;
    const json_object *earlier = find_by_content(l->tokens, token);
    const json_object *id =
        earlier ? json_object_object_get(earlier, "id") : find_by_content(l->vocab, token);
    special |= json_object_is_type(token, json_type_string) || part_flag(token, "special", false);
    json_object *full = JSON_OBJECT(
        {"id", json_object_new_int64(id ? json_as_int(id) : l->next_id++)},
        {"content", json_object_get(token_content(token))},
        {"single_word", json_object_new_boolean(part_flag(token, "single_word", false))},
        {"lstrip", json_object_new_boolean(part_flag(token, "lstrip", false))},
        {"rstrip", json_object_new_boolean(part_flag(token, "rstrip", false))},
        {"normalized", json_object_new_boolean(part_flag(token, "normalized", !special))},
        {"special", json_object_new_boolean(special || part_flag(earlier, "special", false))});
    put_by_content(l->tokens, full);
    json_object_put(full);
}

typedef struct {
    long long id;
    size_t place;
    const json_object *token;
} listed_token;

static int lowest_id_first(const void *left, const void *right)
{
    const listed_token *a = left, *b = right;
    if (a->id != b->id) return a->id < b->id ? -1 : 1;
    return a->place < b->place ? -1 : 1;
}

/* `listed` has tokens by their ids, as added_tokens_decoder does. Those that have a key, such as
 * the eos_token, become special. */
static void add_listed(token_list *l, json_object *listed)
{
    listed_token *new = calloc(json_key_count(listed) + 1, sizeof *new);
    if (!new) {
        l->status = FAIL_MEMORY(l->err);
        return;
    }
    size_t count = 0;
    const char *id;
    const json_object *token;
    JSON_FOREACH (listed, id, token) {
        new[count] = (listed_token){strtoll(id, NULL, 10), count, token};
        count++;
    }
    qsort(new, count, sizeof *new, lowest_id_first);
    for (size_t i = 0; i < count; i++)
        add_token(l, new[i].token, find_by_content(l->named, new[i].token));
    free(new);
}

/* `missing` has the special tokens that were no added tokens, each as it was first named. */
static void add_if_missing(token_list *l, json_object *missing, json_object *token)
{
    json_object *first = find_by_content(missing, token);
    if (first ? json_object_equal(first, token) : find_by_content(l->tokens, token) != NULL) return;
    if (!first) put_by_content(missing, token);
    add_token(l, token, find_by_content(l->named, token));
}

static void add_special_tokens(token_list *l, const tokenizer_setup *s)
{
    json_object *missing = json_object_new_object(), *token;
    const char *key;
    JSON_FOREACH (s->named, key, token) add_if_missing(l, missing, token);
    for (size_t i = 0; i < json_item_count(s->extras); i++)
        add_if_missing(l, missing, json_item(s->extras, i));
    json_object_put(missing);
    if (!s->class->resets_special_tokens) return;
    JSON_FOREACH (s->named, key, token) add_token(l, token_content(token), true);
    for (size_t i = 0; i < json_item_count(s->extras); i++)
        add_token(l, token_content(json_item(s->extras, i)), true);
}

/* Without added_tokens_decoder, the list is that of added_tokens.json with the file's own tokens.
 * A class that builds its own pipeline starts with no added tokens. */
static void add_all(token_list *l, json_object *own, const tokenizer_setup *s)
{
    json_object *decoder, *token;
    const bool has_decoder = json_object_object_get_ex(s->config, "added_tokens_decoder", &decoder);
    json_object *listed = has_decoder ? json_object_get(decoder) : json_copy(s->listed);
    for (size_t i = 0; !l->status && i < json_item_count(own); i++) {
        token = json_item(own, i);
        if ((l->status = part_check_options(token, TOKEN_OPTIONS, l->err)))
            error_prefix(l->err, TOKENIZER_JSON ": added_tokens");
        if (!s->class->pipeline) add_token(l, token, false);
        if (!has_decoder)
            json_object_object_add(listed,
                                   id_key(json_as_int(json_object_object_get(token, "id"))).text,
                                   json_object_get(token));
    }
    const char *key;
    JSON_FOREACH (s->named, key, token) put_by_content(l->named, token);
    if (!l->status) add_listed(l, listed);
    json_object_put(listed);
    add_special_tokens(l, s);
}

moiety_status complete_added_tokens(json_object *file, const tokenizer_setup *s, moiety_error *err)
{
    json_object *own = json_object_object_get(file, "added_tokens");
    if (own && !json_object_is_type(own, json_type_array)) return MOIETY_OK; /* refused later */
    const json_object *vocab =
        json_object_object_get(json_object_object_get(file, "model"), "vocab");
    token_list l = {.vocab = vocab,
                    .tokens = json_object_new_object(),
                    .named = json_object_new_object(),
                    .next_id = (int64_t)json_key_count(vocab),
                    .err = err};
    add_all(&l, own, s);
    json_object *list = json_object_new_array();
    const char *content;
    json_object *token;
    JSON_FOREACH (l.tokens, content, token) json_object_array_add(list, json_object_get(token));
    json_object_object_add(file, "added_tokens", list);
    json_object_put(l.tokens);
    json_object_put(l.named);
    return l.status;
}
