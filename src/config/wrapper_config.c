/* Splits a wrapper's config into the language model's keys and the rest, and joins them again. */
#include "config/wrapper_config.h"

#include <string.h>

/* transformers takes these from the wrapper, unless they are missing or null there. */
static const char *const winning_keys[] = {"tie_word_embeddings", "eos_token_id"};

static const char *type_of(const json_object *values)
{
    return json_as_string(json_object_object_get(values, "model_type"));
}

static void copy_key(json_object *to, const json_object *from, const char *key)
{
    json_object_object_add(to, key, json_copy(json_object_object_get(from, key)));
}

json_object *wrapper_config_split(model_config *config, json_object *outer, json_object **winning)
{
    const json_object *given = json_object_object_get(outer, TEXT_CONFIG);
    json_object *text = given ? json_copy(given) : json_object_new_object();
    json_remove(outer, TEXT_CONFIG);
    if (!config->wrapper) config->wrapper = json_object_new_object();
    json_merge(config->wrapper, outer);
    const wrapper *w = wrapper_named(type_of(config->wrapper));
    if (w) json_object_object_add(text, "model_type", json_object_new_string(w->text_type));
    *winning = json_object_new_object();
    for (size_t i = 0; i < COUNT_OF(winning_keys); i++) {
        if (json_object_object_get(outer, winning_keys[i]))
            copy_key(*winning, outer, winning_keys[i]);
    }
    return text;
}

const wrapper *config_wrapper(const model_config *config)
{
    const wrapper *w = wrapper_named(type_of(config->wrapper));
    const char *text_type = type_of(config->values);
    return w && text_type && strcmp(text_type, w->text_type) == 0 ? w : NULL;
}

json_object *wrapper_config_join(const model_config *config, json_object *text)
{
    /* The wrapper's class and the language model's class each read these from their own config. */
    static const char *const shared_keys[] = {"tie_word_embeddings", "dtype", "torch_dtype"};
    json_object *out = json_copy(config->wrapper);
    for (size_t i = 0; i < COUNT_OF(shared_keys); i++) copy_key(out, text, shared_keys[i]);
    if (!json_has(out, "transformers_version")) copy_key(out, text, "transformers_version");
    json_remove(text, "transformers_version");
    const char *key;
    const json_object *unused;
    JSON_FOREACH (config->overrides, key, unused) {
        if (text_ends_with(key, "_token_id") && json_has(out, key)) copy_key(out, text, key);
    }
    json_remove(text, "architectures");
    json_object_object_add(
        out, "architectures",
        JSON_ARRAY(json_object_new_string(config_wrapper(config)->architecture)));
    json_object_object_add(out, TEXT_CONFIG, text);
    return out;
}

void set_with_text_config(json_object *config, const char *key, json_object *value)
{
    json_object *text = json_object_object_get(config, TEXT_CONFIG);
    if (json_object_is_type(text, json_type_object))
        json_object_object_add(text, key, json_copy(value));
    json_object_object_add(config, key, value);
}
