/* Gathering a config's keys from files and settings. */
#include "config/config.h"

#include "base/file.h"

#include <stdlib.h>
#include <string.h>

const char *const expert_count_keys[] = {"num_experts", "num_local_experts", "n_routed_experts",
                                         NULL};

/* transformers 5 keeps these inside rope_parameters, whose old name is rope_scaling. */
static const char *const moved_keys[] = {"rope_theta", "partial_rotary_factor"};

static moiety_status put(model_config *config, const char *key, json_t *value, const char *place,
                         moiety_error *err)
{
    if (!config->values) config->values = json_object();
    if (!config->places) config->places = json_object();
    moiety_status status = MOIETY_OK;
    const bool is_rope = strcmp(key, "rope_parameters") == 0 || strcmp(key, "rope_scaling") == 0;
    for (size_t i = 0; !status && is_rope && i < COUNT_OF(moved_keys); i++) {
        json_t *inner = json_object_get(value, moved_keys[i]);
        if (inner) status = put(config, moved_keys[i], inner, place, err);
    }
    if (is_rope) {
        json_object_del(config->values, "rope_parameters");
        json_object_del(config->values, "rope_scaling");
    }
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
    /* Where a file says it twice, transformers takes the old name, and the inner values. */
    const json_t *old = json_object_get(values, "rope_scaling");
    const bool by_old_name =
        json_is_object(old) ? json_object_size(old) > 0 : old && !json_is_null(old);
    json_object_del(values, by_old_name ? "rope_parameters" : "rope_scaling");
    const json_t *rope = by_old_name ? old : json_object_get(values, "rope_parameters");
    for (size_t i = 0; i < COUNT_OF(moved_keys); i++) {
        if (json_object_get(rope, moved_keys[i])) json_object_del(values, moved_keys[i]);
    }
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
    const moiety_status status = json_read_object(&values, path, SHORT_JSON, err);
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
    return json_read_object(&config->generation, generation.text, SHORT_JSON, err);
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

const char *config_place(const model_config *config, const char *key)
{
    const char *place = json_string_value(json_object_get(config->places, key));
    return place ? place : config->source ? config->source : "";
}

json_t *config_defaults(const family *f)
{
    json_t *all = json_load_own(family_common_defaults);
    json_t *own = json_load_own(f->defaults);
    const bool merged = json_object_update(all, own) == 0;
    json_decref(own);
    if (merged) return all;
    json_decref(all);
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
