/* Added tokens that only tokenizer_config.json lists. */
#include "tokenizer/listed.h"

#include "tokenizer/parts.h"

#include <stdlib.h>

typedef struct {
    long long id;
    size_t place;
    json_t *token;
} listed_token;

static int lowest_id_first(const void *left, const void *right)
{
    const listed_token *a = left, *b = right;
    if (a->id != b->id) return a->id < b->id ? -1 : 1;
    return a->place < b->place ? -1 : 1;
}

/* Those of `listed` whose contents are not in `added`. `missing` has room for all. */
static moiety_status find_missing(listed_token *missing, size_t *count, json_t *listed,
                                  const json_t *added, moiety_error *err)
{
    json_t *known = json_object();
    moiety_status status = MOIETY_OK;
    for (size_t i = 0; !status && i < json_array_size(added); i++) {
        const text_span text = part_text(json_array_get(added, i), "content");
        if (text.bytes && json_object_setn_new_nocheck(known, text.bytes, text.size, json_true()))
            status = FAIL_MEMORY(err);
    }
    const char *id;
    json_t *token;
    json_object_foreach (listed, id, token) {
        const text_span text = part_text(token, "content");
        if (!text.bytes || json_object_getn(known, text.bytes, text.size)) continue;
        missing[*count] = (listed_token){strtoll(id, NULL, 10), *count, token};
        ++*count;
    }
    json_decref(known);
    return status;
}

static moiety_status append_missing(json_t *file, json_t *listed, moiety_error *err)
{
    json_t *added = json_object_get(file, "added_tokens");
    moiety_status status = MOIETY_OK;
    if (!added || json_is_null(added))
        json_put(file, "added_tokens", added = json_array(), &status, err);
    if (status || !json_is_array(added)) return status;
    listed_token *missing = calloc(json_object_size(listed), sizeof *missing);
    if (!missing) return FAIL_MEMORY(err);
    size_t count = 0;
    status = find_missing(missing, &count, listed, added, err);
    qsort(missing, count, sizeof *missing, lowest_id_first);
    for (size_t i = 0; i < count; i++) {
        json_object_del(missing[i].token, "__type");
        json_append(added, json_incref(missing[i].token), &status, err);
    }
    free(missing);
    return status;
}

moiety_status add_listed_tokens(json_t *file, const tokenizer *t, moiety_error *err)
{
    const tokenizer_file *beside = tokenizer_find(t, "tokenizer_config.json");
    if (!beside) return MOIETY_OK;
    json_t *config;
    moiety_status status = tokenizer_parse(&config, beside, beside->name, err);
    json_t *listed = json_object_get(config, "added_tokens_decoder");
    if (json_object_size(listed)) status = append_missing(file, listed, err);
    json_decref(config);
    return status;
}
