/* Writing a config back, in a form that transformers 4 and 5 both read. */
#include "config/encoders.h"
#include "config/task_config.h"

/* Version 4 reads rope_theta and rope_scaling, and version 5 rope_parameters. */
static void put_rope(json_object *out, const rope_spec *rope)
{
    json_object *settings =
        JSON_OBJECT({"rope_type", json_object_new_string(rope_type_name(rope->kind))});
    if (rope->kind != ROPE_DEFAULT)
        json_object_object_add(settings, "factor", json_object_new_double(rope->factor));
    if (rope->kind == ROPE_LLAMA3) {
        json_object_object_add(settings, "low_freq_factor",
                               json_object_new_double(rope->low_freq_factor));
        json_object_object_add(settings, "high_freq_factor",
                               json_object_new_double(rope->high_freq_factor));
        json_object_object_add(settings, "original_max_position_embeddings",
                               json_object_new_int64(rope->original_length));
    }
    json_remove(out, "rope_scaling");
    if (rope->kind != ROPE_DEFAULT)
        json_object_object_add(out, "rope_scaling", json_copy(settings));
    json_object_object_add(out, "rope_theta", json_object_new_double(rope->theta));
    json_object_object_add(settings, "rope_theta", json_object_new_double(rope->theta));
    json_object_object_add(out, "rope_parameters", settings);
}

static void put_expert_count(json_object *out, const model_config *config, const family *f)
{
    json_object *count = json_copy(json_object_object_get(out, f->moe.count_key));
    for (const char *const *key = expert_count_keys; *key; key++) {
        if (!json_has(config->values, *key)) continue;
        json_object_put(count);
        count = json_copy(json_object_object_get(config->values, *key));
        json_remove(out, *key);
    }
    json_object_object_add(out, f->moe.count_key, count);
}

/* transformers 5 checks types, and 0 is not a float to it. */
static void put_floats(json_object *out, json_object *defaults)
{
    const char *key;
    const json_object *usual;
    JSON_FOREACH (defaults, key, usual) {
        const json_object *value = json_object_object_get(out, key);
        if (json_object_is_type(usual, json_type_double) &&
            json_object_is_type(value, json_type_int))
            json_object_object_add(out, key, json_object_new_double(json_as_double(value)));
    }
}

/* Keys are saved in sorted order, which would shuffle stacks that have names. */
json_object *classifier_for_saving(const model_config *config, const model_spec *spec)
{
    (void)spec;
    json_object *out = json_copy(config->values);
    json_object_object_add(out, "stack", encoders_listed(json_object_object_get(out, "stack")));
    json_object_object_add(out, "dtype", json_object_new_string("float32"));
    json_object_object_add(out, "torch_dtype", json_object_new_string("float32"));
    return out;
}

/* Left out of a GLM's config, the count is 1. */
void config_drop_prediction_layers(json_object *values)
{
    const family *f = family_named(json_as_string(json_object_object_get(values, "model_type")));
    const bool has_other_name = json_remove(values, "num_mtp_layers");
    if (has_other_name || json_has(values, "num_nextn_predict_layers") || (f && f->mtp_marker))
        json_object_object_add(values, "num_nextn_predict_layers", json_object_new_int64(0));
}

json_object *language_model_for_saving(const model_config *config, const model_spec *spec)
{
    json_object *defaults = config_defaults(spec->family), *out = json_copy(defaults);
    /* Left out, it stays left out, so that training on from here takes the same default again. */
    json_remove(out, "router_aux_loss_coef");
    json_object *ours = JSON_OBJECT(
        {"model_type", json_object_new_string(spec->family->model_type)},
        {"architectures", JSON_ARRAY(json_object_new_string(spec->family->architecture))},
        {"dtype", json_object_new_string("float32")},
        {"torch_dtype", json_object_new_string("float32")},
        {"num_key_value_heads", json_object_new_int64(spec->attention.kv_heads)},
        {"head_dim", json_object_new_int64(spec->attention.head_dim)});
    json_merge(out, config->values);
    json_merge(out, ours);
    put_floats(out, defaults);
    put_rope(out, &spec->attention.rope);
    if (spec->family->moe.count_key) put_expert_count(out, config, spec->family);
    config_drop_prediction_layers(out);
    /* These name files, code and kernels that are the starting model's. */
    static const char *const outdated[] = {
        "_name_or_path",    "transformers_weights", "auto_map",
        "custom_pipelines", "attn_implementation",  "experts_implementation"};
    for (size_t i = 0; i < COUNT_OF(outdated); i++) json_remove(out, outdated[i]);
    /* Without this, transformers takes a Mistral's large tokenizer for a faulty one. */
    if (!json_has(out, "transformers_version"))
        json_object_object_add(out, "transformers_version", json_object_new_string("5.0.0"));
    /* In a Mistral, transformers takes this key, whatever it says, for another family. */
    if (!family_has_layer_types(spec->family)) json_remove(out, "layer_types");
    json_object_put(ours);
    json_object_put(defaults);
    return out;
}

json_object *config_for_saving(const model_config *config, const model_spec *spec)
{
    return task_config_of(spec->family->task)->for_saving(config, spec);
}
