/* A run's identity. */
#include "train/identity.h"

#include "config/encoders.h"
#include "train/settings.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

#define START "model.from"

/* One of a model's settings. It is left out where it has its usual value, as in the records from
 * before it existed. */
typedef struct {
    const char *key;
    double value, usual;
    enum { INTEGER, REAL, FLAG } type;
    bool shapes; /* the tensors */
} model_setting;

#define ALWAYS NAN
enum { MODEL_SETTINGS = 34 };

static void list_model(model_setting *out, const model_spec *s)
{
    const attention_spec *a = &s->attention;
    const scoring rule = s->moe.experts ? s->moe.scoring : (scoring){false, true, 1, 1, 1};
    const model_setting all[] = {
        {"model.vocab_size", (double)s->vocab, ALWAYS, INTEGER, true},
        {"model.hidden_size", (double)s->width, ALWAYS, INTEGER, true},
        {"model.num_hidden_layers", (double)s->layers, ALWAYS, INTEGER, true},
        {"model.num_attention_heads", (double)a->heads, ALWAYS, INTEGER, true},
        {"model.num_key_value_heads", (double)a->kv_heads, ALWAYS, INTEGER, true},
        {"model.head_dim", (double)a->head_dim, ALWAYS, INTEGER, true},
        {"model.num_local_experts", (double)s->moe.experts, ALWAYS, INTEGER, true},
        {"model.intermediate_size", (double)(s->mlp_hidden ? s->mlp_hidden : s->moe.hidden), ALWAYS,
         INTEGER, true},
        {"model.moe_intermediate_size", s->mlp_hidden ? (double)s->moe.hidden : 0, 0, INTEGER,
         true},
        {"model.shared_expert_intermediate_size", (double)s->shared_hidden, 0, INTEGER, true},
        {"model.tie_word_embeddings", s->tied, ALWAYS, FLAG, true},
        {"model.qkv_bias", s->qkv_bias, 0, FLAG, true},
        {"model.mlp_bias", s->mlp_bias, 0, FLAG, true},
        {"model.use_qk_norm", s->qk_norm != QK_NORM_NONE, 0, FLAG, true},
        {"model.sliding_window", (double)a->window, ALWAYS},
        {"model.num_experts_per_tok", (double)s->moe.top_k, ALWAYS},
        {"model.pad_token_id", (double)s->pad_id, ALWAYS},
        {"model.rms_norm_eps", s->norm_eps, ALWAYS, REAL},
        {"model.initializer_range", s->init_deviation, ALWAYS, REAL},
        {"model.rope_theta", s->rope.theta, ALWAYS, REAL},
        {"model.rope.factor", s->rope.factor, 0, REAL},
        {"model.rope.low_freq_factor", s->rope.few_turns, 0, REAL},
        {"model.rope.high_freq_factor", s->rope.many_turns, 0, REAL},
        {"model.rope.original_max_position_embeddings", (double)s->rope.original_length, 0},
        {"model.partial_rotary_factor", (double)s->rope.width / (double)a->head_dim, 1, REAL},
        {"model.attention_multiplier", a->scale, 1 / sqrtf((float)a->head_dim), REAL},
        {"model.attention_dropout", a->dropout, 0, REAL},
        {"model.embedding_multiplier", s->embedding_scale, 1, REAL},
        {"model.residual_multiplier", s->branch_scale, 1, REAL},
        {"model.logits_scaling", 1 / s->logit_scale, 1, REAL},
        {"model.norm_topk_prob", rule.normalise, 1, FLAG},
        {"model.routed_scaling_factor", rule.scale, 1, REAL},
        {"model.n_group", (double)rule.groups, 1},
        {"model.topk_group", (double)rule.top_groups, 1},
    };
    _Static_assert(COUNT_OF(all) == MODEL_SETTINGS, "the count is that of the list");
    memcpy(out, all, sizeof all);
}

#define DENSE_LAYERS "model.mlp_only_layers"

static void put_layers(json_t *out, const char *key, const model_spec *s, int trait,
                       moiety_status *status, moiety_error *err)
{
    json_t *layers = json_array();
    for (int64_t layer = 0; layer < s->layers; layer++) {
        if (s->traits[layer] & trait) json_append(layers, json_integer(layer), status, err);
    }
    if (json_array_size(layers)) json_put(out, key, json_incref(layers), status, err);
    json_decref(layers);
}

#define STACK "model.stack."
#define CLASSES "model.num_labels"

static moiety_status put_classifier(json_t *out, const model_spec *s, moiety_error *err)
{
    const image_form *form = &s->image;
    moiety_status status = MOIETY_OK;
    json_put(out, "model.model_type", json_string(s->family->model_type), &status, err);
    json_put(out, CLASSES, json_integer(s->vocab), &status, err);
    json_put(out, "model.image_size",
             json_pack("[II]", (json_int_t)form->height, (json_int_t)form->width), &status, err);
    json_put(out, "model.image_mean", json_floats(form->mean, form->channels), &status, err);
    json_put(out, "model.image_std", json_floats(form->deviation, form->channels), &status, err);
    for (int i = 0; !status && i < s->encoders.count; i++) {
        json_t *settings = encoder_to_json(&s->encoders.at[i]), *value;
        if (!settings) return FAIL_MEMORY(err);
        const char *key;
        json_object_foreach (settings, key, value) {
            char name[64];
            snprintf(name, sizeof name, STACK "%d.%s", i, key);
            json_put(out, name, json_incref(value), &status, err);
        }
        json_decref(settings);
    }
    return status;
}

static moiety_status put_model(json_t *out, const model_spec *s, moiety_error *err)
{
    if (is_classifier(s)) return put_classifier(out, s, err);
    model_setting all[MODEL_SETTINGS];
    list_model(all, s);
    moiety_status status = MOIETY_OK;
    json_put(out, "model.model_type", json_string(s->family->model_type), &status, err);
    for (const model_setting *m = all; m < all + MODEL_SETTINGS; m++) {
        if (m->value == m->usual) continue;
        json_put(out, m->key,
                 m->type == REAL   ? json_real(m->value)
                 : m->type == FLAG ? json_boolean(m->value != 0)
                                   : json_integer((json_int_t)m->value),
                 &status, err);
    }
    if (s->moe.experts) put_layers(out, DENSE_LAYERS, s, LAYER_DENSE, &status, err);
    if (s->attention.window)
        put_layers(out, "model.full_attention_layers", s, LAYER_NO_WINDOW, &status, err);
    return status;
}

static json_t *data_identity(const corpus *c)
{
    if (c->images.count)
        return json_sprintf("%lld images, checksum %s", (long long)c->images.count,
                            checksum_text(c->images.fingerprint).text);
    const long long tokens = c->stream.length;
    const short_text sum = checksum_text(stream_fingerprint(&c->stream));
    if (c->example_count == 0) return json_sprintf("%lld tokens, checksum %s", tokens, sum.text);
    const uint64_t of_examples =
        checksum_of(c->examples, (size_t)c->example_count * sizeof *c->examples,
                    stream_fingerprint(&c->example_ids));
    return json_sprintf("%lld tokens, checksum %s; %lld examples, checksum %s", tokens, sum.text,
                        (long long)c->example_count, checksum_text(of_examples).text);
}

moiety_status identity_make(json_t **out, const moiety_run *run, const run_inputs *in,
                            moiety_error *err)
{
    *out = json_object();
    moiety_status status = put_model(*out, &in->spec, err);
    if (!status) status = run_settings(run, *out, err);
    json_put(*out, "router.balance_weight", json_real(in->balance_weight), &status, err);
    json_put(*out, "router.jitter", json_real(router_training_of(run, &in->spec).jitter), &status,
             err);
    /* Their number may be raised, as that of the steps may. */
    if (run->train.epochs) json_put(*out, "train.epochs", json_string("set"), &status, err);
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
    if (strncmp(key, STACK, strlen(STACK)) == 0) return encoder_key_shapes(strrchr(key, '.') + 1);
    model_setting all[MODEL_SETTINGS];
    list_model(all, &(model_spec){0});
    for (const model_setting *m = all; m < all + MODEL_SETTINGS; m++) {
        if (strcmp(key, m->key) == 0) return m->shapes;
    }
    return strcmp(key, "model.model_type") == 0 || strcmp(key, DENSE_LAYERS) == 0 ||
           strcmp(key, CLASSES) == 0;
}

/* A run moves between a CPU and a GPU with no more than a note. */
static bool is_of_the_device(const char *key)
{
    return strcmp(key, "train.device") == 0 || strcmp(key, "train.precision") == 0;
}

static moiety_status list_changes(json_t *identity, json_t *saved, text_list *changes,
                                  bool *matters, bool *reshapes, moiety_error *err)
{
    json_t *either = json_copy(identity);
    moiety_status status =
        json_object_update_missing(either, saved) == 0 ? MOIETY_OK : FAIL_MEMORY(err);
    for (void *at = json_object_iter(either); at && !status;
         at = json_object_iter_next(either, at)) {
        const char *key = json_object_iter_key(at);
        const json_t *then = json_object_get(saved, key), *now = json_object_get(identity, key);
        if (json_equal(now, then)) continue;
        *matters = *matters || !is_of_the_device(key);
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
    bool matters = false, reshapes = false;
    json_t *complete = json_object();
    if (!status) status = run_default_settings(complete, err);
    if (!status && json_object_update(complete, saved) != 0) status = FAIL_MEMORY(err);
    if (!status) status = list_changes(identity, complete, changes, &matters, &reshapes, err);
    json_decref(complete);
    if (status || !matters || (accepts && !reshapes)) return status;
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
