/* From a config's keys to a model's description, refusing whatever would not be computed as
 * transformers computes it. */
#include "base/integer.h"
#include "model/config.h"

#include <math.h>
#include <string.h>

enum { MAX_SIZE = 1 << 24, MAX_LAYERS = 4096, MAX_EXPERTS = 65536, MAX_HEADS = 4096 };

/* Keys that transformers writes for any model, or that only have another key's meaning. */
static const char *const general_keys[] = {"model_type",
                                           "architectures",
                                           "dtype",
                                           "torch_dtype",
                                           "transformers_version",
                                           "_name_or_path",
                                           "use_cache",
                                           "output_router_logits",
                                           "output_hidden_states",
                                           "output_attentions",
                                           "return_dict",
                                           "is_encoder_decoder",
                                           "chunk_size_feed_forward",
                                           "id2label",
                                           "label2id",
                                           "problem_type",
                                           "attn_implementation",
                                           "experts_implementation",
                                           "rope_parameters",
                                           "rope_scaling",
                                           "num_experts"};

/* The first failure sticks, so that a description can be read without a check on every line. */
typedef struct {
    const model_config *config;
    json_t *defaults;
    text_list *notes;
    moiety_status status;
    moiety_error *err;
} reader;

static json_t *given(const reader *r, const char *key)
{
    return json_object_get(r->config->values, key);
}

static json_t *value_of(const reader *r, const char *key)
{
    return given(r, key) ? given(r, key) : json_object_get(r->defaults, key);
}

static const char *place_of(const reader *r, const char *key)
{
    const char *place = json_string_value(json_object_get(r->config->places, key));
    return place ? place : r->config->source ? r->config->source : "";
}

/* Starts the message "<place><key> is <value>" and says whether to go on with it. */
static bool complain(reader *r, const char *key)
{
    if (r->status) return false;
    const bool assumed = !given(r, key) && value_of(r, key);
    r->status =
        REFUSE(r->err, "%s%s is %s%s", place_of(r, key), key, json_quote(value_of(r, key)).text,
               assumed ? " (transformers' default)" : "");
    return true;
}

#define REQUIRE(r, holds, key, ...)                                                                \
    (!(holds) && complain(r, key) ? error_append((r)->err, __VA_ARGS__) : (void)0)

/* After a failure these return a value in range, so that later arithmetic is safe. */
static int64_t read_integer(reader *r, const char *key, int64_t least, int64_t most)
{
    const json_t *value = value_of(r, key);
    const int64_t number = json_integer_value(value);
    REQUIRE(r, json_is_integer(value) && number >= least && number <= most, key,
            "; use a whole number from %lld to %lld", (long long)least, (long long)most);
    return clamp_i64(number, least, most);
}

static int64_t read_or(reader *r, const char *key, int64_t least, int64_t most, int64_t if_null)
{
    return json_is_null(value_of(r, key)) ? if_null : read_integer(r, key, least, most);
}

static const char *noted(reader *r, const char *key)
{
    if (!r->status && r->notes && !given(r, key))
        r->status = text_list_add(
            r->notes, r->err, "the model's config leaves out %s; taking transformers' default, %s",
            key, json_quote(value_of(r, key)).text);
    return key;
}

static double read_number(reader *r, const char *key, double least)
{
    const json_t *value = value_of(r, key);
    const double number = json_number_value(value);
    REQUIRE(r, json_is_number(value) && number >= least && number <= 1e30, key,
            "; use a number from %g to 1e30", least);
    return number;
}

static const family *find_family(reader *r)
{
    const char *type = json_string_value(given(r, "model_type"));
    for (size_t i = 0; type && family_at(i); i++) {
        if (strcmp(type, family_at(i)->model_type) == 0) return family_at(i);
    }
    REQUIRE(r, false, "model_type", "; this version knows");
    for (size_t i = 0; family_at(i); i++)
        error_append(r->err, "%s %s", i ? "," : "", family_at(i)->model_type);
    return NULL;
}

static void check_typed_keys(reader *r)
{
    const char *key, *known;
    json_t *unused;
    json_object_foreach (r->config->typed, key, unused) {
        nearest_word nearest = {.typed = key};
        json_object_foreach (r->defaults, known, unused) nearest_offer(&nearest, known);
        for (size_t i = 0; i < COUNT_OF(general_keys); i++)
            nearest_offer(&nearest, general_keys[i]);
        if (r->status || (nearest.best && nearest.distance == 0)) continue;
        r->status =
            REFUSE(r->err, "%s%s is not a key of this model's config; ", place_of(r, key), key);
        if (nearest.best)
            error_append(r->err, "did you mean %s?", nearest.best);
        else
            error_append(r->err, "remove it");
    }
}

/* These mean nothing here, but transformers would not open a saved config that has them wrong. */
static void check_carried_keys(reader *r)
{
    static const char *const flags[] = {
        "use_cache",         "output_router_logits", "output_hidden_states",
        "output_attentions", "return_dict",          "is_encoder_decoder"};
    for (size_t i = 0; i < COUNT_OF(flags); i++) {
        const json_t *value = given(r, flags[i]);
        REQUIRE(r, !value || json_is_null(value) || json_is_boolean(value), flags[i],
                "; use true or false");
    }
    static const char *const maps[] = {"id2label", "label2id"};
    for (size_t i = 0; i < COUNT_OF(maps); i++) {
        const json_t *value = given(r, maps[i]);
        REQUIRE(r, !value || json_is_null(value) || json_is_object(value), maps[i],
                "; use {...}, or remove it");
    }
}

static bool is_text(const json_t *value, const char *text)
{
    return json_is_string(value) && strcmp(json_string_value(value), text) == 0;
}

static bool is_plain_rope(json_t *settings)
{
    bool plain = !settings || json_is_null(settings) || json_is_object(settings);
    const char *key;
    const json_t *value;
    json_object_foreach (settings, key, value) {
        if (strcmp(key, "rope_type") == 0 || strcmp(key, "type") == 0)
            plain &= is_text(value, "default");
        else
            plain &= strcmp(key, "rope_theta") == 0 ||
                     (strcmp(key, "partial_rotary_factor") == 0 && json_number_value(value) == 1);
    }
    return plain;
}

static void refuse_unsupported(reader *r)
{
    const json_t *activation = value_of(r, "hidden_act"),
                 *partial = given(r, "partial_rotary_factor");
    REQUIRE(r, is_text(activation, "silu") || is_text(activation, "swish"), "hidden_act",
            "; this version computes only silu");
    static const char *const must_be_zero[] = {"attention_dropout", "router_jitter_noise"};
    for (size_t i = 0; i < COUNT_OF(must_be_zero); i++)
        REQUIRE(r, read_number(r, must_be_zero[i], 0) == 0, must_be_zero[i],
                ", which this version does not compute; set it to 0");
    static const char *const ropes[] = {"rope_parameters", "rope_scaling"};
    for (size_t i = 0; i < COUNT_OF(ropes); i++)
        REQUIRE(r, is_plain_rope(given(r, ropes[i])), ropes[i],
                "; this version computes only the rope_type default, with a rope_theta");
    REQUIRE(r, !json_is_number(partial) || json_number_value(partial) == 1, "partial_rotary_factor",
            "; this version turns whole heads only");
    REQUIRE(r, !json_is_object(given(r, "quantization_config")), "quantization_config",
            "; use the model's unquantized weights");
}

static void read_attention(reader *r, model_spec *spec)
{
    attention_spec *a = &spec->attention;
    a->heads = read_integer(r, noted(r, "num_attention_heads"), 1, MAX_HEADS);
    a->kv_heads = read_or(r, noted(r, "num_key_value_heads"), 1, MAX_HEADS, a->heads);
    REQUIRE(r, a->heads % a->kv_heads == 0, "num_key_value_heads",
            ", which does not divide num_attention_heads, %lld; use a divisor, such as 1 or %lld",
            (long long)a->heads, (long long)a->heads);
    a->head_dim = read_or(r, "head_dim", 2, MAX_HEAD_DIM, spec->width / a->heads);
    const bool usable = a->head_dim >= 2 && a->head_dim <= MAX_HEAD_DIM && a->head_dim % 2 == 0;
    if (json_is_null(value_of(r, "head_dim")))
        REQUIRE(
            r, usable, "num_attention_heads",
            ", so a head has %lld of hidden_size's %lld elements, but rotary positions turn pairs; "
            "set head_dim to an even number up to %d",
            (long long)a->head_dim, (long long)spec->width, MAX_HEAD_DIM);
    REQUIRE(r, usable, "head_dim",
            ", but rotary positions turn pairs of elements; use an even number");
    a->window = read_or(r, "sliding_window", 1, INT32_MAX, 0);
    spec->rope_theta = read_number(r, "rope_theta", 1);
}

static void read_experts(reader *r, moe_spec *moe)
{
    const json_t *other_name = given(r, "num_experts"), *usual_name = given(r, "num_local_experts");
    REQUIRE(r, !other_name || !usual_name || json_equal(other_name, usual_name), "num_experts",
            ", but num_local_experts is %s and means the same; keep one",
            json_quote(usual_name).text);
    moe->experts =
        read_integer(r, other_name ? "num_experts" : noted(r, "num_local_experts"), 1, MAX_EXPERTS);
    moe->top_k = read_integer(r, noted(r, "num_experts_per_tok"), 1, MAX_EXPERTS);
    REQUIRE(r, moe->top_k <= moe->experts, "num_experts_per_tok",
            ", more than num_local_experts; use 1 to %lld", (long long)moe->experts);
    moe->hidden = read_integer(r, noted(r, "intermediate_size"), 1, MAX_SIZE);
    read_number(r, "router_aux_loss_coef", 0);
}

static bool read_end_ids(const json_t *ends, model_spec *spec)
{
    const size_t count = json_is_array(ends) ? json_array_size(ends) : !json_is_null(ends);
    for (spec->end_count = 0; (size_t)spec->end_count < count; spec->end_count++) {
        const json_t *id =
            json_is_array(ends) ? json_array_get(ends, (size_t)spec->end_count) : ends;
        if (!json_is_integer(id) || count > MAX_END_IDS) return false;
        spec->end_ids[spec->end_count] = json_integer_value(id);
    }
    return true;
}

static void read_special_ids(reader *r, model_spec *spec)
{
    /* As in PyTorch, a negative one counts from the end. */
    spec->pad_id = -1;
    if (!json_is_null(value_of(r, "pad_token_id")))
        spec->pad_id =
            (read_integer(r, "pad_token_id", -spec->vocab, spec->vocab - 1) + spec->vocab) %
            spec->vocab;
    read_or(r, "bos_token_id", INT32_MIN, INT32_MAX, 0);

    REQUIRE(r, read_end_ids(value_of(r, "eos_token_id"), spec), "eos_token_id",
            "; use null, an id, or a list of up to %d", MAX_END_IDS);
    const json_t *ends = json_object_get(r->config->generation, "eos_token_id");
    if (!r->status && ends && !read_end_ids(ends, spec))
        r->status =
            REFUSE(r->err,
                   GENERATION_CONFIG ": eos_token_id is %s; use null, an id, or a list of up to %d",
                   json_quote(ends).text, MAX_END_IDS);
}

static void read_model(reader *r, model_spec *spec)
{
    spec->vocab = read_integer(r, noted(r, "vocab_size"), 1, MAX_SIZE);
    spec->width = read_integer(r, noted(r, "hidden_size"), 1, MAX_SIZE);
    spec->layers = read_integer(r, noted(r, "num_hidden_layers"), 1, MAX_LAYERS);
    read_attention(r, spec);
    read_experts(r, &spec->moe);
    spec->norm_eps = read_number(r, "rms_norm_eps", 0);
    spec->init_deviation = read_number(r, "initializer_range", 0);
    read_integer(r, "max_position_embeddings", 1, INT32_MAX);
    const json_t *tied = value_of(r, "tie_word_embeddings");
    REQUIRE(r, json_is_boolean(tied), "tie_word_embeddings", "; use true or false");
    spec->tied = json_is_true(tied);
    read_special_ids(r, spec);
}

moiety_status config_describe(const model_config *config, model_spec *spec, text_list *notes,
                              moiety_error *err)
{
    reader r = {.config = config, .notes = notes, .err = err};
    *spec = (model_spec){.family = find_family(&r)};
    if (!spec->family) return r.status;
    r.defaults = json_loads(spec->family->defaults, 0, NULL);
    if (!r.defaults) return FAIL_MEMORY(err);
    check_typed_keys(&r);
    check_carried_keys(&r);
    refuse_unsupported(&r);
    read_model(&r, spec);
    json_decref(r.defaults);
    return r.status;
}
