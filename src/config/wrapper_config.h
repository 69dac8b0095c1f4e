/* A multimodal wrapper's config, whose text_config describes the language model. */
#pragma once

#include "config/config.h"

#define TEXT_CONFIG "text_config"

/* Splits a config whose model_type, or else that of `config`, is a wrapper's. `outer` loses its
 * text_config, and is merged into `config->wrapper`. Returns the language model's keys. `*winning`
 * gets those of the wrapper's keys that replace them. Release both. */
json_object *wrapper_config_split(model_config *config, json_object *outer, json_object **winning);

/* Returns the wrapper of the config's family, or NULL if the config has none. */
const wrapper *config_wrapper(const model_config *config);

/* Returns the wrapper's config around `text`, and takes ownership of that. */
json_object *wrapper_config_join(const model_config *config, json_object *text);

/* Sets a key of a config.json, and also of its text_config. Takes ownership of `value`. */
void set_with_text_config(json_object *config, const char *key, json_object *value);
