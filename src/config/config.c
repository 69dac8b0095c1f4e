/* Merges a config's keys from files and overrides, and records where each key was set. */
#include "config/config.h"

#include "base/file.h"
#include "config/wrapper_config.h"

#include <stdlib.h>
#include <string.h>

const char *const expert_count_keys[] = {"num_experts", "num_local_experts", "n_routed_experts",
                                         NULL};

/* transformers 5 keeps these inside rope_parameters, whose old name is rope_scaling. */
static const char *const nested_rope_keys[] = {"rope_theta", "partial_rotary_factor"};

static void set_key(model_config *config, const char *key, const json_object *value,
                    const char *location)
{
    if (!config->values) config->values = json_object_new_object();
    if (!config->locations) config->locations = json_object_new_object();
    const bool is_rope = strcmp(key, "rope_parameters") == 0 || strcmp(key, "rope_scaling") == 0;
    for (size_t i = 0; is_rope && i < COUNT_OF(nested_rope_keys); i++) {
        json_object *inner;
        if (json_object_object_get_ex(value, nested_rope_keys[i], &inner))
            set_key(config, nested_rope_keys[i], inner, location);
    }
    if (is_rope) {
        json_remove(config->values, "rope_parameters");
        json_remove(config->values, "rope_scaling");
    }
    json_object_object_add(config->values, key, json_copy(value));
    json_object_object_add(config->locations, key, json_object_new_string(location));
}

/* Adds every key of `values`, and takes ownership of `values`. `path` leads to them in `source`. */
static moiety_status add_keys(model_config *config, json_object *values, const char *source,
                              const char *path, moiety_error *err)
{
    free(config->source);
    config->source = text_format("%s: %s", source, path);
    const moiety_status status = config->source ? MOIETY_OK : FAIL_MEMORY(err);
    /* If a file has both, transformers prefers rope_scaling to rope_parameters, and a nested key to
     * the top-level key of the same name. */
    const json_object *rope_scaling = json_object_object_get(values, "rope_scaling");
    const bool uses_rope_scaling = json_object_is_type(rope_scaling, json_type_object)
                                       ? json_key_count(rope_scaling) > 0
                                       : rope_scaling != NULL;
    json_remove(values, uses_rope_scaling ? "rope_parameters" : "rope_scaling");
    const json_object *rope =
        uses_rope_scaling ? rope_scaling : json_object_object_get(values, "rope_parameters");
    for (size_t i = 0; i < COUNT_OF(nested_rope_keys); i++) {
        if (json_has(rope, nested_rope_keys[i])) json_remove(values, nested_rope_keys[i]);
    }
    const char *key;
    json_object *value;
    JSON_FOREACH (values, key, value) {
        if (!status) set_key(config, key, value, config->source);
    }
    json_object_put(values);
    return status;
}

/* Adds a whole config.json, and takes ownership of `values`. */
static moiety_status add_values(model_config *config, json_object *values, const char *source,
                                moiety_error *err)
{
    const json_object *type = json_object_object_get(values, "model_type"),
                      *text = json_object_object_get(values, TEXT_CONFIG);
    if (!wrapper_named(json_as_string(type)) && !(config->wrapper && text && !type))
        return add_keys(config, values, source, "", err);
    moiety_status status = MOIETY_OK;
    if (text && !json_object_is_type(text, json_type_object)) {
        status = REFUSE(err, "%s: " TEXT_CONFIG " is %s; use {...} with the language model's keys",
                        source, json_quote(text).text);
    } else {
        json_object *winning, *inner = wrapper_config_split(config, values, &winning);
        const char *key;
        const json_object *unused;
        JSON_FOREACH (winning, key, unused) json_remove(inner, key);
        status = add_keys(config, winning, source, "", err);
        if (add_keys(config, inner, source, TEXT_CONFIG ".", err)) status = MOIETY_NO_MEMORY;
    }
    json_object_put(values);
    return status;
}

moiety_status config_add_file(model_config *config, const char *path, moiety_error *err)
{
    json_object *values;
    const moiety_status status = json_read_object(&values, path, SHORT_JSON, err);
    return status ? status : add_values(config, values, path, err);
}

moiety_status config_add_copy(model_config *config, const json_object *values,
                              const json_object *generation, const char *source, moiety_error *err)
{
    if (generation) config->generation = json_copy(generation);
    return add_values(config, json_copy(values), source, err);
}

moiety_status config_add_folder(model_config *config, const char *folder, moiety_error *err)
{
    const file_path generation = path_join(folder, GENERATION_CONFIG);
    const moiety_status status =
        config_add_file(config, path_join(folder, "config.json").text, err);
    if (status || !path_exists(generation.text)) return status;
    return json_read_object(&config->generation, generation.text, SHORT_JSON, err);
}

static moiety_status set_text_keys(model_config *config, const json_object *text,
                                   const char *location, moiety_error *err)
{
    moiety_status status = MOIETY_OK;
    const char *key;
    json_object *value;
    JSON_FOREACH (text, key, value) {
        if (!status)
            status = config_set_owned(config, key, json_object_get(value),
                                      text_format("%s" TEXT_CONFIG ".", location), err);
    }
    return status;
}

moiety_status config_set(model_config *config, const char *key, json_object *value,
                         const char *location, moiety_error *err)
{
    if (strcmp(key, TEXT_CONFIG) == 0 && json_object_is_type(value, json_type_object))
        return set_text_keys(config, value, location, err);
    const wrapper *w = strcmp(key, "model_type") == 0 ? wrapper_named(json_as_string(value)) : NULL;
    if (w && !config->wrapper) config->wrapper = JSON_OBJECT({key, json_copy(value)});
    if (w)
        return config_set_owned(config, key, json_object_new_string(w->text_type), strdup(location),
                                err);
    if (!config->overrides) config->overrides = json_object_new_object();
    if (!config->source) config->source = strdup(location);
    if (!config->source) return FAIL_MEMORY(err);
    set_key(config, key, value, location);
    json_object_object_add(config->overrides, key, json_object_new_boolean(true));
    return MOIETY_OK;
}

moiety_status config_set_owned(model_config *config, const char *key, json_object *value,
                               char *location, moiety_error *err)
{
    const moiety_status status =
        location ? config_set(config, key, value, location, err) : FAIL_MEMORY(err);
    json_object_put(value);
    free(location);
    return status;
}

const char *config_key_location(const model_config *config, const char *key)
{
    const char *location = json_as_string(json_object_object_get(config->locations, key));
    return location ? location : config->source ? config->source : "";
}

json_object *config_defaults(const family *f)
{
    json_object *all = json_tokener_parse(family_common_defaults);
    json_object *family_defaults = json_tokener_parse(f->defaults);
    json_merge(all, family_defaults);
    if (f->activation_key) json_remove(all, "hidden_act");
    if (f->attention.by_layer_type) json_remove(all, "rope_theta");
    json_object_put(family_defaults);
    return all;
}

void config_free(model_config *config)
{
    json_object_put(config->values);
    json_object_put(config->locations);
    json_object_put(config->overrides);
    json_object_put(config->generation);
    json_object_put(config->wrapper);
    free(config->source);
    *config = (model_config){0};
}
