/* Merges a model's config.json with overrides, validates it, and writes it back. */
#pragma once

#include "base/text.h"
#include "formats/json.h"
#include "model/spec.h"

#define GENERATION_CONFIG "generation_config.json"

/* A model's config, with the origin of each key. A zeroed struct is an empty config. */
typedef struct {
    json_object *values;
    /* Maps each key to the prefix of its error messages, such as "run.yaml:4: model.config." or
     * "config.json: ". */
    json_object *locations;
    json_object *overrides; /* The keys that the user set through config_set. */
    char *source;           /* The prefix of the error message for a missing key. */
    /* The contents of GENERATION_CONFIG, which are saved with the model, or NULL. */
    json_object *generation;
    /* If `values` came from a multimodal wrapper's text_config: the wrapper's other keys. */
    json_object *wrapper;
} model_config;

/* These add keys to a config, and later keys replace earlier ones. Unknown keys from a file or a
 * copy are kept, and saved with the model. An unknown key from config_set is an error in
 * config_describe, because it is probably a typo. */
moiety_status config_add_file(model_config *config, const char *path, moiety_error *err);
moiety_status config_add_folder(model_config *config, const char *folder, moiety_error *err);
moiety_status config_add_copy(model_config *config, const json_object *values,
                              const json_object *generation, const char *source, moiety_error *err);
moiety_status config_set(model_config *config, const char *key, json_object *value,
                         const char *location, moiety_error *err);

/* Like config_set, but takes ownership of `value` and `location`. A NULL `location` is reported as
 * a failed allocation. */
moiety_status config_set_owned(model_config *config, const char *key, json_object *value,
                               char *location, moiety_error *err);

/* Returns where a key was set, as the prefix for the key's name in an error message. */
const char *config_key_location(const model_config *config, const char *key);

/* Returns the task of the config's model_type. An unknown type counts as a language model. */
task_kind config_task(const model_config *config);

/* Validates the config and fills `spec`. A missing key has the same default as in transformers. If
 * such a default sets a size, a note is added to `notes`, which may be NULL. */
moiety_status config_describe(const model_config *config, model_spec *spec, text_list *notes,
                              moiety_error *err);

/* Returns true if config_describe rejects the config because a size exceeds its limit, and not
 * because a feature is unsupported. */
bool config_exceeds_limits(const model_config *config);

/* Returns the config.json to save, in a form that transformers 4 and 5 both read. The result shares
 * no JSON value with `config`, so the thread of an async save may call this. */
json_object *config_for_saving(const model_config *config, const model_spec *spec);

/* Adds EOS ids to the generation config, which is created if necessary. Its eos_token_id then has
 * the ids of `spec`, those of an overridden eos_token_id, and those of `eos_ids` that are in the
 * vocabulary. */
moiety_status config_add_eos_ids(model_config *config, const model_spec *spec,
                                 const int64_t *eos_ids, size_t eos_count, moiety_error *err);

/* Does the work of moiety_model_default_sampling. */
moiety_status config_read_sampling(const model_config *config, bool do_sample,
                                   moiety_sampling *sampling, moiety_error *err);

/* Sets a config's number of multi-token prediction layers to 0, if it has or implies that key. */
void config_drop_mtp_layers(json_object *values);

/* Returns a new object with every key of the family's config, and its default in transformers. */
json_object *config_defaults(const family *f);

/* The alternative keys for the number of experts. The list ends with NULL. */
extern const char *const expert_count_keys[];

void config_free(model_config *config);
