/* Builds a language model's spec from its config. It rejects any option for which moiety's outputs
 * would differ from those of transformers. */
#include "config/keys.h"
#include "config/wrapper_config.h"

#include <math.h>

/* Keys that are valid in every family: transformers writes them for any model, or they are aliases
 * of other keys. */
static const char *const common_keys[] = {"model_type",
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
                                          "partial_rotary_factor",
                                          "pretraining_tp",
                                          "num_nextn_predict_layers",
                                          "num_mtp_layers"};

static const family *find_family(key_reader *r)
{
    const family *found = family_named(json_as_string(key_given(r, "model_type")));
    if (found) return found;
    REQUIRE(r, false, "model_type", "; this version supports");
    for (size_t i = 0; family_at(i); i++)
        error_append(r->err, "%s %s", i ? "," : "", family_at(i)->model_type);
    for (size_t i = 0; wrapper_at(i); i++) error_append(r->err, ", %s", wrapper_at(i)->model_type);
    return NULL;
}

static void check_override_keys(key_reader *r, const family *f)
{
    const char *key, *known;
    json_object *unused;
    JSON_FOREACH (r->config->overrides, key, unused) {
        if (r->status) break;
        nearest_word nearest = {.typed = key};
        JSON_FOREACH (r->defaults, known, unused) nearest_offer(&nearest, known);
        for (size_t i = 0; i < COUNT_OF(common_keys); i++) nearest_offer(&nearest, common_keys[i]);
        for (size_t i = 0; f->moe.count_key && expert_count_keys[i]; i++)
            nearest_offer(&nearest, expert_count_keys[i]);
        if (f->attention.by_layer_type) nearest_offer(&nearest, "per_layer_config");
        reject_unknown_key(r, nearest);
    }
}

/* moiety ignores these keys and saves them unchanged, but transformers would fail to load a saved
 * config in which they have the wrong type. */
static void check_passthrough_keys(key_reader *r)
{
    static const char *const flags[] = {
        "use_cache",   "output_router_logits", "output_hidden_states", "output_attentions",
        "return_dict", "is_encoder_decoder",   "use_double_wide_mlp"};
    for (size_t i = 0; i < COUNT_OF(flags); i++) {
        const json_object *value = key_given(r, flags[i]);
        REQUIRE(r, !value || json_object_is_type(value, json_type_boolean), flags[i],
                "; use true or false");
    }
    if (key_is_given(r, "vocab_size_per_layer_input"))
        key_integer(r, "vocab_size_per_layer_input", 0, INT32_MAX);
    static const char *const maps[] = {"id2label", "label2id"};
    for (size_t i = 0; i < COUNT_OF(maps); i++) {
        const json_object *value = key_given(r, maps[i]);
        REQUIRE(r, !value || json_object_is_type(value, json_type_object), maps[i],
                "; use {...}, or remove it");
    }
}

static void reject_unsupported(key_reader *r, const family *f)
{
    for (const char *const *key = f->unsupported_sizes; *key; key++)
        REQUIRE(r, key_integer(r, *key, 0, INT32_MAX) == 0, *key,
                ", which this version does not support; use a model in which it is 0");
    REQUIRE(r, f->attention.by_layer_type || json_key_count(key_given(r, "per_layer_config")) == 0,
            "per_layer_config",
            ", which this version does not support; use a model whose layers share their sizes");
}

static bool read_eos_ids(const json_object *eos, model_spec *spec)
{
    const size_t count =
        json_object_is_type(eos, json_type_array) ? json_item_count(eos) : eos != NULL;
    for (spec->end_count = 0; (size_t)spec->end_count < count; spec->end_count++) {
        const json_object *id = json_object_is_type(eos, json_type_array)
                                    ? json_item(eos, (size_t)spec->end_count)
                                    : eos;
        if (!json_object_is_type(id, json_type_int) || count > MAX_END_IDS) return false;
        spec->end_ids[spec->end_count] = json_as_int(id);
    }
    return true;
}

static void read_special_ids(key_reader *r, model_spec *spec)
{
    /* As with padding_idx in PyTorch, a negative id counts from the end of the vocabulary. */
    spec->pad_id = -1;
    if (key_value(r, "pad_token_id"))
        spec->pad_id =
            (key_integer(r, "pad_token_id", -spec->vocab, spec->vocab - 1) + spec->vocab) %
            spec->vocab;
    key_integer_or(r, "bos_token_id", INT32_MIN, INT32_MAX, 0);

    REQUIRE(r, read_eos_ids(key_value(r, "eos_token_id"), spec), "eos_token_id",
            "; use null, an id, or a list of up to %d", MAX_END_IDS);
    const json_object *eos = json_object_object_get(r->config->generation, "eos_token_id");
    if (!r->status && json_has(r->config->generation, "eos_token_id") && !read_eos_ids(eos, spec))
        r->status =
            REFUSE(r->err,
                   GENERATION_CONFIG ": eos_token_id is %s; use null, an id, or a list of up to %d",
                   json_quote(eos).text, MAX_END_IDS);
}

static void read_model(key_reader *r, model_spec *spec)
{
    spec->vocab = key_size(r, "vocab_size", MAX_SIZE);
    spec->width = key_size(r, "hidden_size", MAX_SIZE);
    spec->layers = key_size(r, "num_hidden_layers", MAX_LAYERS);
    describe_mixers(r, spec);
    describe_feed_forward(r, spec);
    spec->norm_eps = key_number(r, "rms_norm_eps", 0);
    spec->embedding_scale = spec->branch_scale = spec->logit_scale = 1;
    if (spec->family->multipliers) {
        spec->embedding_scale = key_number(r, "embedding_multiplier", 0);
        spec->branch_scale = key_number(r, "residual_multiplier", 0);
        spec->logit_scale = 1 / key_number(r, "logits_scaling", 1e-30);
    }
    if (spec->family->scales_embeddings) spec->embedding_scale = sqrt((double)spec->width);
    if (spec->family->caps_logits && key_value(r, "final_logit_softcapping"))
        spec->logit_cap = key_number(r, "final_logit_softcapping", 1e-30);
    spec->init_stddev = key_number(r, "initializer_range", 0);
    key_integer(r, "max_position_embeddings", 1, INT32_MAX);
    spec->tied = key_flag_or(r, "tie_word_embeddings", false);
    read_special_ids(r, spec);
}

void describe_language_model(key_reader *r, model_spec *spec)
{
    *spec = (model_spec){.family = find_family(r), .wrapper = config_wrapper(r->config)};
    if (!spec->family) return;
    r->defaults = config_defaults(spec->family);
    check_override_keys(r, spec->family);
    check_passthrough_keys(r);
    reject_unsupported(r, spec->family);
    read_model(r, spec);
    json_object_put(r->defaults);
}
