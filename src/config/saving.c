/* Writing a config back, in a form that transformers 4 and 5 both read. */
#include "config/encoders.h"

/* Version 4 reads rope_theta and rope_scaling, and version 5 rope_parameters. */
static void put_rope(json_t *out, const rope_spec *rope, moiety_status *status)
{
    json_t *settings = json_pack("{s:s}", "rope_type", rope_type_name(rope->kind));
    if (rope->kind != ROPE_DEFAULT)
        json_put(settings, "factor", json_real(rope->factor), status, NULL);
    if (rope->kind == ROPE_LLAMA3) {
        json_put(settings, "low_freq_factor", json_real(rope->few_turns), status, NULL);
        json_put(settings, "high_freq_factor", json_real(rope->many_turns), status, NULL);
        json_put(settings, "original_max_position_embeddings", json_integer(rope->original_length),
                 status, NULL);
    }
    json_object_del(out, "rope_scaling");
    if (rope->kind != ROPE_DEFAULT)
        json_put(out, "rope_scaling", json_shallow_copy(settings), status, NULL);
    json_put(out, "rope_theta", json_real(rope->theta), status, NULL);
    json_put(settings, "rope_theta", json_real(rope->theta), status, NULL);
    json_put(out, "rope_parameters", settings, status, NULL);
}

static void put_expert_count(json_t *out, const model_config *config, const family *f,
                             moiety_status *status)
{
    json_t *count = json_incref(json_object_get(out, f->count_key));
    for (const char *const *key = expert_count_keys; *key; key++) {
        if (!json_object_get(config->values, *key)) continue;
        json_decref(count);
        count = json_incref(json_object_get(config->values, *key));
        json_object_del(out, *key);
    }
    json_put(out, f->count_key, count, status, NULL);
}

/* transformers 5 checks types, and 0 is not a float to it. */
static void put_floats(json_t *out, json_t *defaults, moiety_status *status)
{
    const char *key;
    const json_t *usual;
    json_object_foreach (defaults, key, usual) {
        const json_t *value = json_object_get(out, key);
        if (json_is_real(usual) && json_is_integer(value))
            json_put(out, key, json_real(json_number_value(value)), status, NULL);
    }
}

/* Keys are saved in sorted order, which would shuffle stacks that have names. */
static json_t *classifier_for_saving(const model_config *config)
{
    json_t *out = json_shallow_copy(config->values);
    moiety_status status = MOIETY_OK;
    json_put(out, "stack", encoders_listed(json_object_get(out, "stack")), &status, NULL);
    json_put(out, "dtype", json_string("float32"), &status, NULL);
    json_put(out, "torch_dtype", json_string("float32"), &status, NULL);
    if (!status) return out;
    json_decref(out);
    return NULL;
}

/* Left out of a GLM's config, the count is 1. */
void config_drop_prediction_layers(json_t *values, moiety_status *status, moiety_error *err)
{
    const family *f = family_named(json_string_value(json_object_get(values, "model_type")));
    const bool has_other_name = json_object_del(values, "num_mtp_layers") == 0;
    if (has_other_name || json_object_get(values, "num_nextn_predict_layers") ||
        (f && f->draft_mark))
        json_put(values, "num_nextn_predict_layers", json_integer(0), status, err);
}

json_t *config_for_saving(const model_config *config, const model_spec *spec)
{
    if (is_classifier(spec)) return classifier_for_saving(config);
    json_t *defaults = config_defaults(spec->family), *out = json_shallow_copy(defaults);
    /* Left out, it stays left out, so that training on from here takes the same default again. */
    json_object_del(out, "router_aux_loss_coef");
    json_t *ours =
        json_pack("{s:s, s:[s], s:s, s:s, s:I, s:I}", "model_type", spec->family->model_type,
                  "architectures", spec->family->architecture, "dtype", "float32", "torch_dtype",
                  "float32", "num_key_value_heads", (json_int_t)spec->attention.kv_heads,
                  "head_dim", (json_int_t)spec->attention.head_dim);
    const bool merged =
        json_object_update(out, config->values) == 0 && json_object_update(out, ours) == 0;
    moiety_status status = merged ? MOIETY_OK : MOIETY_NO_MEMORY;
    put_floats(out, defaults, &status);
    put_rope(out, &spec->rope, &status);
    if (spec->family->count_key) put_expert_count(out, config, spec->family, &status);
    config_drop_prediction_layers(out, &status, NULL);
    /* These name files, code and kernels that are the starting model's. */
    static const char *const outdated[] = {
        "_name_or_path",    "transformers_weights", "auto_map",
        "custom_pipelines", "attn_implementation",  "experts_implementation"};
    for (size_t i = 0; i < COUNT_OF(outdated); i++) json_object_del(out, outdated[i]);
    /* Without this, transformers takes a Mistral's large tokenizer for a faulty one. */
    if (!json_object_get(out, "transformers_version"))
        json_put(out, "transformers_version", json_string("5.0.0"), &status, NULL);
    /* In a Mistral, transformers takes this key, whatever it says, for another family. */
    if (!json_object_get(defaults, "layer_types")) json_object_del(out, "layer_types");
    json_decref(ours);
    json_decref(defaults);
    if (!status) return out;
    json_decref(out);
    return NULL;
}
