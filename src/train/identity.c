/* A run's identity. */
#include "train/identity.h"

#include "base/checksum.h"

#include <string.h>

#define START "model.from"

static json_t *model_identity(const model_spec *s)
{
    const struct {
        const char *key;
        int64_t value;
    } sizes[] = {{"model.vocab_size", s->vocab},
                 {"model.hidden_size", s->width},
                 {"model.num_hidden_layers", s->layers},
                 {"model.num_attention_heads", s->attention.heads},
                 {"model.num_key_value_heads", s->attention.kv_heads},
                 {"model.head_dim", s->attention.head_dim},
                 {"model.sliding_window", s->attention.window},
                 {"model.num_local_experts", s->moe.experts},
                 {"model.num_experts_per_tok", s->moe.top_k},
                 {"model.intermediate_size", s->moe.hidden},
                 {"model.pad_token_id", s->pad_id}};
    json_t *out = json_pack("{s:s, s:f, s:f, s:f, s:b}", "model.model_type", s->family->model_type,
                            "model.rms_norm_eps", s->norm_eps, "model.rope_theta", s->rope_theta,
                            "model.initializer_range", s->init_deviation,
                            "model.tie_word_embeddings", s->tied);
    moiety_status status = MOIETY_OK;
    for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++)
        json_put(out, sizes[i].key, json_integer(sizes[i].value), &status, NULL);
    if (!status) return out;
    json_decref(out);
    return NULL;
}

static json_t *data_identity(const token_stream *stream)
{
    return json_sprintf("%lld tokens, checksum %s", (long long)stream->length,
                        checksum_text(stream->fingerprint).text);
}

moiety_status identity_make(json_t **out, const moiety_run *run, const run_inputs *in,
                            moiety_error *err)
{
    *out = model_identity(&in->spec);
    moiety_status status = *out ? run_settings(run, *out, err) : FAIL_MEMORY(err);
    json_put(*out, "router.balance_weight", json_real(in->balance_weight), &status, err);
    json_put(*out, "data.train", data_identity(&in->train), &status, err);
    json_put(*out, "data.tokenizer", json_string(tokenizer_fingerprint(&in->tokenizer).text),
             &status, err);
    return status;
}

moiety_status identity_set_start(json_t *identity, const char *start, moiety_error *err)
{
    moiety_status status = MOIETY_OK;
    json_put(identity, START, json_string(start), &status, err);
    return status;
}

json_t *identity_for_ranks(json_t *identity, const run_inputs *in)
{
    json_t *copy = json_copy(identity);
    if (json_object_set_new(copy, "data.valid", data_identity(&in->valid)) == 0) return copy;
    json_decref(copy);
    return NULL;
}

moiety_status identity_take_start(json_t *identity, const json_t *saved, moiety_error *err)
{
    const char *start = json_string_value(json_object_get(saved, START));
    return start ? identity_set_start(identity, start, err) : MOIETY_OK;
}

static bool shapes_tensors(const char *key)
{
    static const char *const keys[] = {
        "model.model_type",         "model.vocab_size",          "model.hidden_size",
        "model.num_hidden_layers",  "model.num_attention_heads", "model.num_key_value_heads",
        "model.head_dim",           "model.num_local_experts",   "model.intermediate_size",
        "model.tie_word_embeddings"};
    for (size_t i = 0; i < COUNT_OF(keys); i++) {
        if (strcmp(key, keys[i]) == 0) return true;
    }
    return false;
}

static moiety_status list_changes(json_t *identity, json_t *saved, text_list *changes,
                                  bool *reshapes, moiety_error *err)
{
    json_t *either = json_copy(identity);
    moiety_status status =
        json_object_update_missing(either, saved) == 0 ? MOIETY_OK : FAIL_MEMORY(err);
    for (void *at = json_object_iter(either); at && !status;
         at = json_object_iter_next(either, at)) {
        const char *key = json_object_iter_key(at);
        const json_t *then = json_object_get(saved, key), *now = json_object_get(identity, key);
        if (json_equal(now, then)) continue;
        *reshapes = *reshapes || shapes_tensors(key);
        status = text_list_add(changes, err, "%s was %s and is now %s", key, json_quote(then).text,
                               json_quote(now).text);
    }
    json_decref(either);
    return status;
}

moiety_status identity_check(json_t *identity, json_t *saved, const char *source, bool accepts,
                             text_list *changes, moiety_error *err)
{
    moiety_status status =
        json_object_get(identity, START) ? MOIETY_OK : identity_take_start(identity, saved, err);
    bool reshapes = false;
    if (!status) status = list_changes(identity, saved, changes, &reshapes, err);
    if (status || changes->count == 0 || (accepts && !reshapes)) return status;
    error_set(err, "%s is from a run with other settings; ", source);
    if (reshapes)
        error_append(
            err, "its tensors do not fit these, so put them back, or choose another output.dir:");
    else
        error_append(err, "put them back, choose another output.dir, or go on under the new ones "
                          "with --accept-changes:");
    for (size_t i = 0; i < changes->count; i++) error_append(err, "\n  %s", changes->items[i]);
    return MOIETY_BAD_INPUT;
}
