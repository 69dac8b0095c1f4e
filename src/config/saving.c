/* Builds the config.json of a saved model, in a form that transformers 4 and 5 both read. */
#include "config/encoders.h"
#include "config/mixer_keys.h"
#include "config/task_config.h"
#include "config/wrapper_config.h"

static void write_expert_count(json_object *out, const model_config *config, const family *f)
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

/* transformers 5 checks types, and rejects an integer such as 0 for a key whose default is a
 * float. */
static void convert_integers_to_floats(json_object *out, json_object *defaults)
{
    const char *key;
    const json_object *default_value;
    JSON_FOREACH (defaults, key, default_value) {
        const json_object *value = json_object_object_get(out, key);
        if (json_object_is_type(default_value, json_type_double) &&
            json_object_is_type(value, json_type_int))
            json_object_object_add(out, key, json_object_new_double(json_as_double(value)));
    }
}

/* Named stacks are saved as a list, because config.json's sorted keys would reorder them. */
json_object *classifier_for_saving(const model_config *config, const model_spec *spec)
{
    (void)spec;
    json_object *out = json_copy(config->values);
    json_object_object_add(out, "stack", encoders_to_list(json_object_object_get(out, "stack")));
    json_object_object_add(out, "dtype", json_object_new_string("float32"));
    json_object_object_add(out, "torch_dtype", json_object_new_string("float32"));
    return out;
}

/* A GLM config needs the key even if it had none, because the default there is 1. */
void config_drop_mtp_layers(json_object *values)
{
    const family *f = family_named(json_as_string(json_object_object_get(values, "model_type")));
    const bool had_alias = json_remove(values, "num_mtp_layers");
    if (had_alias || json_has(values, "num_nextn_predict_layers") || (f && f->mtp_marker))
        json_object_object_add(values, "num_nextn_predict_layers", json_object_new_int64(0));
}

static void remove_stale_keys(json_object *out)
{
    /* These keys name files, formats, code and kernels that belong to the starting model. */
    static const char *const stale_keys[] = {
        "_name_or_path",       "transformers_weights",   "auto_map",           "custom_pipelines",
        "attn_implementation", "experts_implementation", "quantization_config"};
    for (size_t i = 0; i < COUNT_OF(stale_keys); i++) json_remove(out, stale_keys[i]);
}

json_object *language_model_for_saving(const model_config *config, const model_spec *spec)
{
    json_object *defaults = config_defaults(spec->family), *out = json_copy(defaults);
    /* If the config lacks this key, the saved config lacks it too. A run that starts from the saved
     * model then uses the same default balance weight as this run. */
    json_remove(out, "router_aux_loss_coef");
    json_object *derived = JSON_OBJECT(
        {"model_type", json_object_new_string(spec->family->model_type)},
        {"architectures", JSON_ARRAY(json_object_new_string(spec->family->architecture))},
        {"dtype", json_object_new_string("float32")},
        {"torch_dtype", json_object_new_string("float32")});
    json_merge(out, config->values);
    json_merge(out, derived);
    convert_integers_to_floats(out, defaults);
    if (spec->logit_cap != 0) /* Its default is null, which tells no type. */
        json_object_object_add(out, "final_logit_softcapping",
                               json_object_new_double(spec->logit_cap));
    write_mixer_keys(out, spec);
    if (spec->family->moe.count_key) write_expert_count(out, config, spec->family);
    config_drop_mtp_layers(out);
    remove_stale_keys(out);
    /* Without this key, transformers mistakes a Mistral's large tokenizer for a faulty one. */
    if (!json_has(out, "transformers_version"))
        json_object_object_add(out, "transformers_version", json_object_new_string("5.0.0"));
    json_object_put(derived);
    json_object_put(defaults);
    if (!config_wrapper(config)) return out;
    out = wrapper_config_join(config, out);
    remove_stale_keys(out);
    return out;
}

json_object *config_for_saving(const model_config *config, const model_spec *spec)
{
    return task_config_of(spec->family->task)->for_saving(config, spec);
}
