/* Gathering a config's keys from files and settings, and writing them back. */
#include "model/config.h"

#include "base/file.h"

#include <stdlib.h>
#include <string.h>

static moiety_status put(model_config *config, const char *key, json_t *value, const char *place,
                         moiety_error *err)
{
    if (!config->values) config->values = json_object();
    if (!config->places) config->places = json_object();
    /* transformers 5 keeps the base inside rope_parameters, whose old name is rope_scaling. */
    moiety_status status = MOIETY_OK;
    const bool is_rope = strcmp(key, "rope_parameters") == 0 || strcmp(key, "rope_scaling") == 0;
    json_t *theta = is_rope ? json_object_get(value, "rope_theta") : NULL;
    if (theta) status = put(config, "rope_theta", theta, place, err);
    json_put(config->values, key, json_incref(value), &status, err);
    json_put(config->places, key, json_string_nocheck(place), &status, err);
    return status;
}

/* Takes over `values`, which may be NULL after a failed allocation. */
static moiety_status add_values(model_config *config, json_t *values, const char *source,
                                moiety_error *err)
{
    free(config->source);
    config->source = text_format("%s: ", source);
    moiety_status status = values && config->source ? MOIETY_OK : FAIL_MEMORY(err);
    /* Where a file says it twice, transformers takes the old name, and the inner base. */
    const bool by_old_name = json_object_size(json_object_get(values, "rope_scaling")) > 0;
    if (by_old_name) json_object_del(values, "rope_parameters");
    if (json_object_get(json_object_get(values, by_old_name ? "rope_scaling" : "rope_parameters"),
                        "rope_theta"))
        json_object_del(values, "rope_theta");
    const char *key;
    json_t *value;
    json_object_foreach (values, key, value) {
        if (!status) status = put(config, key, value, config->source, err);
    }
    json_decref(values);
    return status;
}

moiety_status config_add_file(model_config *config, const char *path, moiety_error *err)
{
    json_t *values;
    const moiety_status status = json_read_object(&values, path, err);
    return status ? status : add_values(config, values, path, err);
}

moiety_status config_add_copy(model_config *config, const json_t *values, const json_t *generation,
                              const char *source, moiety_error *err)
{
    if (generation && !(config->generation = json_deep_copy(generation))) return FAIL_MEMORY(err);
    return add_values(config, json_deep_copy(values), source, err);
}

moiety_status config_add_folder(model_config *config, const char *folder, moiety_error *err)
{
    const file_path generation = path_join(folder, GENERATION_CONFIG);
    const moiety_status status =
        config_add_file(config, path_join(folder, "config.json").text, err);
    if (status || !path_exists(generation.text)) return status;
    return json_read_object(&config->generation, generation.text, err);
}

moiety_status config_set(model_config *config, const char *key, json_t *value, const char *place,
                         moiety_error *err)
{
    if (!config->typed) config->typed = json_object();
    if (!config->source) config->source = strdup(place);
    moiety_status status = config->source ? put(config, key, value, place, err) : FAIL_MEMORY(err);
    json_put(config->typed, key, json_true(), &status, err);
    return status;
}

json_t *config_for_saving(const model_config *config, const model_spec *spec)
{
    json_t *out = json_loads(spec->family->defaults, 0, NULL);
    /* Left out, it stays left out, so that training on from here takes the same default again. */
    json_object_del(out, "router_aux_loss_coef");
    json_t *ours = json_pack(
        "{s:[s], s:s, s:s, s:I, s:I, s:I, s:f, s:{s:s, s:f}, s:f, s:f, s:f, s:f}", "architectures",
        spec->family->architecture, "dtype", "float32", "torch_dtype", "float32",
        "num_key_value_heads", (json_int_t)spec->attention.kv_heads, "head_dim",
        (json_int_t)spec->attention.head_dim, "num_local_experts", (json_int_t)spec->moe.experts,
        "rope_theta", spec->rope_theta, "rope_parameters", "rope_type", "default", "rope_theta",
        spec->rope_theta, "rms_norm_eps", spec->norm_eps, "initializer_range", spec->init_deviation,
        "attention_dropout", 0.0, "router_jitter_noise", 0.0);
    bool whole = json_object_update(out, config->values) == 0 && json_object_update(out, ours) == 0;
    json_decref(ours);

    /* transformers 5 checks types, and 0 is not a float to it. */
    const json_t *coefficient = json_object_get(out, "router_aux_loss_coef");
    if (coefficient)
        whole &= json_object_set_new(out, "router_aux_loss_coef",
                                     json_real(json_number_value(coefficient))) == 0;
    static const char *const outdated[] = {"_name_or_path",       "transformers_version",
                                           "num_experts",         "rope_scaling",
                                           "attn_implementation", "experts_implementation"};
    for (size_t i = 0; i < sizeof outdated / sizeof *outdated; i++)
        json_object_del(out, outdated[i]);
    if (whole) return out;
    json_decref(out);
    return NULL;
}

void config_free(model_config *config)
{
    json_decref(config->values);
    json_decref(config->places);
    json_decref(config->typed);
    json_decref(config->generation);
    free(config->source);
    *config = (model_config){0};
}
