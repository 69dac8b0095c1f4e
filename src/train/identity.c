/* A run's identity. */
#include "train/identity.h"

#include "base/checksum.h"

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

moiety_status identity_check(json_t *identity, json_t *saved, const char *checkpoint,
                             moiety_error *err)
{
    moiety_status status = MOIETY_OK;
    if (!json_object_get(identity, START) && json_object_get(saved, START))
        json_put(identity, START, json_incref(json_object_get(saved, START)), &status, err);
    if (status) return status;

    const char *key;
    const json_t *now;
    json_object_foreach (identity, key, now) {
        const json_t *then = json_object_get(saved, key);
        if (json_equal(now, then)) continue;
        if (!status)
            status = REFUSE(err,
                            "%s is from a run with other settings; choose another output.dir, or "
                            "put these back to resume:",
                            checkpoint);
        error_append(err, "\n  %s was %s and is now %s", key, json_quote(then).text,
                     json_quote(now).text);
    }
    return status;
}
