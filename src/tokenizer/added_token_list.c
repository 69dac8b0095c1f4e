/* Adds tokens in the same order as transformers 5, because the order decides their ids. */
#include "tokenizer/added_token_list.h"

#include "tokenizer/components.h"

#include <stdio.h>
#include <stdlib.h>

#define TOKEN_OPTIONS "id:i content:S single_word:b lstrip:b rstrip:b normalized:b special:b"

typedef struct {
    const json_object *vocab;
    json_object *tokens; /* `tokens` maps content to token, in the order of first addition. */
    /* `named_tokens` maps content to token for named special tokens, such as the eos_token. */
    json_object *named_tokens;
    int64_t next_id;
    moiety_status status;
    moiety_error *err;
} token_list_builder;

short_text id_key(long long id)
{
    short_text key;
    snprintf(key.text, sizeof key.text, "%lld", id);
    return key;
}

/* Returns a token's content as an object key, in which U+0000 becomes JSON_KEY_NUL. Content that
 * needs escaping and does not fit in `escaped` is truncated, but such a token far exceeds the size
 * limit for added tokens and is rejected later. */
enum { ESCAPED_KEY_BYTES = 8 << 10 };
static const char *content_key(const json_object *token, char escaped[ESCAPED_KEY_BYTES])
{
    const text_span text = json_span(token_content(token));
    if (text.size == 0) return NULL;
    if (strlen(text.bytes) == text.size) return text.bytes;
    char *to = escaped;
    for (size_t i = 0; i < text.size && to + sizeof JSON_KEY_NUL < escaped + ESCAPED_KEY_BYTES; i++)
        to = stpcpy(to, text.bytes[i] ? (char[]){text.bytes[i], 0} : JSON_KEY_NUL);
    return escaped;
}

json_object *find_by_content(const json_object *object, const json_object *token)
{
    char escaped[ESCAPED_KEY_BYTES];
    const char *key = content_key(token, escaped);
    return key ? json_object_object_get(object, key) : NULL;
}

void put_by_content(json_object *object, json_object *token)
{
    char escaped[ESCAPED_KEY_BYTES];
    const char *key = content_key(token, escaped);
    if (key) json_object_object_add(object, key, json_object_get(token));
}

/* The tokenizers library ignores the ids in the files. A token that is in the BPE vocabulary keeps
 * that id, and the others are numbered from the vocabulary's size on. A token that is added again
 * keeps its id and stays special if it was, but takes its other flags from the new entry. */
static void add_token(token_list_builder *builder, const json_object *token, bool special)
{
    if (builder->status || json_span(token_content(token)).size == 0) return;
    const json_object *existing = find_by_content(builder->tokens, token);
    const json_object *id =
        existing ? json_object_object_get(existing, "id") : find_by_content(builder->vocab, token);
    special |= json_object_is_type(token, json_type_string) || option_flag(token, "special", false);
    json_object *entry = JSON_OBJECT(
        {"id", json_object_new_int64(id ? json_as_int(id) : builder->next_id++)},
        {"content", json_object_get(token_content(token))},
        {"single_word", json_object_new_boolean(option_flag(token, "single_word", false))},
        {"lstrip", json_object_new_boolean(option_flag(token, "lstrip", false))},
        {"rstrip", json_object_new_boolean(option_flag(token, "rstrip", false))},
        {"normalized", json_object_new_boolean(option_flag(token, "normalized", !special))},
        {"special", json_object_new_boolean(special || option_flag(existing, "special", false))});
    put_by_content(builder->tokens, entry);
    json_object_put(entry);
}

typedef struct {
    long long id;
    size_t position;
    const json_object *token;
} token_with_id;

static int lowest_id_first(const void *left, const void *right)
{
    const token_with_id *a = left, *b = right;
    if (a->id != b->id) return a->id < b->id ? -1 : 1;
    return a->position < b->position ? -1 : 1;
}

/* `tokens_by_id` has the format of added_tokens_decoder. Tokens that are also named special tokens,
 * such as the eos_token, become special. */
static void add_in_id_order(token_list_builder *builder, json_object *tokens_by_id)
{
    token_with_id *sorted = calloc(json_key_count(tokens_by_id) + 1, sizeof *sorted);
    if (!sorted) {
        builder->status = FAIL_MEMORY(builder->err);
        return;
    }
    size_t count = 0;
    const char *id;
    const json_object *token;
    JSON_FOREACH (tokens_by_id, id, token) {
        sorted[count] = (token_with_id){strtoll(id, NULL, 10), count, token};
        count++;
    }
    qsort(sorted, count, sizeof *sorted, lowest_id_first);
    for (size_t i = 0; i < count; i++)
        add_token(builder, sorted[i].token,
                  find_by_content(builder->named_tokens, sorted[i].token));
    free(sorted);
}

/* Adds a special token unless it is already an added token. `newly_added` holds the first entry of
 * each token that this function has added. A later entry with other flags is added again. */
static void add_if_missing(token_list_builder *builder, json_object *newly_added,
                           json_object *token)
{
    json_object *first = find_by_content(newly_added, token);
    if (first ? json_object_equal(first, token) : find_by_content(builder->tokens, token) != NULL)
        return;
    if (!first) put_by_content(newly_added, token);
    add_token(builder, token, find_by_content(builder->named_tokens, token));
}

static void add_special_tokens(token_list_builder *builder, const auto_tokenizer *settings)
{
    json_object *newly_added = json_object_new_object(), *token;
    const char *key;
    JSON_FOREACH (settings->named_tokens, key, token) add_if_missing(builder, newly_added, token);
    for (size_t i = 0; i < json_item_count(settings->extra_tokens); i++)
        add_if_missing(builder, newly_added, json_item(settings->extra_tokens, i));
    json_object_put(newly_added);
    if (!settings->class->resets_special_tokens) return;
    JSON_FOREACH (settings->named_tokens, key, token)
        add_token(builder, token_content(token), true);
    for (size_t i = 0; i < json_item_count(settings->extra_tokens); i++)
        add_token(builder, token_content(json_item(settings->extra_tokens, i)), true);
}

/* Without an added_tokens_decoder, transformers combines added_tokens.json with the added tokens of
 * tokenizer.json. A class that builds its own pipeline starts with no added tokens. */
static void add_all(token_list_builder *builder, json_object *file_tokens,
                    const auto_tokenizer *settings)
{
    json_object *added_tokens_decoder, *token;
    const bool has_added_tokens_decoder =
        json_object_object_get_ex(settings->config, "added_tokens_decoder", &added_tokens_decoder);
    json_object *tokens_by_id = has_added_tokens_decoder ? json_object_get(added_tokens_decoder)
                                                         : json_copy(settings->added_tokens_json);
    for (size_t i = 0; !builder->status && i < json_item_count(file_tokens); i++) {
        token = json_item(file_tokens, i);
        if ((builder->status = check_component_options(token, TOKEN_OPTIONS, builder->err)))
            error_prefix(builder->err, TOKENIZER_JSON ": added_tokens");
        if (!settings->class->pipeline) add_token(builder, token, false);
        if (!has_added_tokens_decoder)
            json_object_object_add(tokens_by_id,
                                   id_key(json_as_int(json_object_object_get(token, "id"))).text,
                                   json_object_get(token));
    }
    const char *key;
    JSON_FOREACH (settings->named_tokens, key, token) put_by_content(builder->named_tokens, token);
    if (!builder->status) add_in_id_order(builder, tokens_by_id);
    json_object_put(tokens_by_id);
    add_special_tokens(builder, settings);
}

moiety_status rebuild_added_tokens(json_object *file, const auto_tokenizer *settings,
                                   moiety_error *err)
{
    json_object *file_tokens = json_object_object_get(file, "added_tokens");
    /* codec_open rejects it. */
    if (file_tokens && !json_object_is_type(file_tokens, json_type_array)) return MOIETY_OK;
    const json_object *vocab =
        json_object_object_get(json_object_object_get(file, "model"), "vocab");
    token_list_builder builder = {.vocab = vocab,
                                  .tokens = json_object_new_object(),
                                  .named_tokens = json_object_new_object(),
                                  .next_id = (int64_t)json_key_count(vocab),
                                  .err = err};
    add_all(&builder, file_tokens, settings);
    json_object *list = json_object_new_array();
    const char *content;
    json_object *token;
    JSON_FOREACH (builder.tokens, content, token)
        json_object_array_add(list, json_object_get(token));
    json_object_object_add(file, "added_tokens", list);
    json_object_put(builder.tokens);
    json_object_put(builder.named_tokens);
    return builder.status;
}
