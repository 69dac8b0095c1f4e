/* A model's config.json: gathering its keys, checking them, and writing them back. */
#pragma once

#include "base/text.h"
#include "formats/json.h"
#include "model/spec.h"

#define GENERATION_CONFIG "generation_config.json"

/* All zero is an empty one. */
typedef struct {
    json_object *values;
    json_object
        *places; /* of each key, for messages: "run.yaml:4: model.config." or "config.json: " */
    json_object *typed;      /* the keys that came through config_set */
    char *source;            /* where to send the user for a key that is missing */
    json_object *generation; /* what GENERATION_CONFIG holds, to be carried along; or NULL */
} model_config;

/* Later keys replace earlier ones. A file may hold keys that mean nothing here, and they are
 * carried along; a typed key that is unknown is taken for a mistake. */
moiety_status config_add_file(model_config *config, const char *path, moiety_error *err);
moiety_status config_add_folder(model_config *config, const char *folder, moiety_error *err);
moiety_status config_add_copy(model_config *config, const json_object *values,
                              const json_object *generation, const char *source, moiety_error *err);
moiety_status config_set(model_config *config, const char *key, json_object *value,
                         const char *place, moiety_error *err);

/* Like config_set, but it takes over `value` and `place`. A NULL place is a failed allocation. */
moiety_status config_take(model_config *config, const char *key, json_object *value, char *place,
                          moiety_error *err);

/* Where a key was given, to go before its name in a message. */
const char *config_place(const model_config *config, const char *key);

/* Returns the task that the config's model_type has. An unknown type counts as a language model. */
task_kind config_task(const model_config *config);

/* Checks the config and describes its model. Keys that are left out mean what they do in
 * transformers; where that decides a size, a remark is added to `notes`, which may be NULL. */
moiety_status config_describe(const model_config *config, model_spec *spec, text_list *notes,
                              moiety_error *err);

/* Whether that refuses it for its sizes, which no model has, rather than for what is not computed.
 */
bool config_is_past_limits(const model_config *config);

/* The config of a saved model, in a form that transformers 4 and 5 both read. It shares no value
 * with `config`, so a saving thread may call this. */
json_object *config_for_saving(const model_config *config, const model_spec *spec);

/* Makes the generation config stop at `end`, unless that is negative, and at a typed eos_token_id,
 * as well as at the ids of `spec`. Makes a generation config if it needs one. */
moiety_status config_stop_at(model_config *config, const model_spec *spec, int64_t end,
                             moiety_error *err);

/* Makes a config say that its model has no layers for predicting several tokens. */
void config_drop_prediction_layers(json_object *values);

/* Every key of the family's config, with the value that transformers assumes. */
json_object *config_defaults(const family *f);

/* The names that the number of experts goes by, up to a NULL. */
extern const char *const expert_count_keys[];

static inline const char *rope_type_name(rope_kind kind)
{
    return kind == ROPE_LLAMA3 ? "llama3" : kind == ROPE_LINEAR ? "linear" : "default";
}

void config_free(model_config *config);
