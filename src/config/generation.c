/* The ids at which a saved model stops generating. */
#include "config/keys.h"

/* Without a generation config, transformers takes these from config.json. */
static const char *const inherited_keys[] = {"bos_token_id",
                                             "pad_token_id",
                                             "use_cache",
                                             "max_length",
                                             "max_new_tokens",
                                             "min_length",
                                             "do_sample",
                                             "num_beams",
                                             "temperature",
                                             "top_k",
                                             "top_p",
                                             "typical_p",
                                             "repetition_penalty",
                                             "length_penalty",
                                             "no_repeat_ngram_size",
                                             "bad_words_ids",
                                             "suppress_tokens",
                                             "begin_suppress_tokens",
                                             "forced_bos_token_id",
                                             "forced_eos_token_id",
                                             NULL};

static moiety_status start_generation_config(model_config *config, const model_spec *spec,
                                             moiety_error *err)
{
    json_t *saved = config_for_saving(config, spec);
    config->generation = json_object();
    moiety_status status = saved && config->generation ? MOIETY_OK : FAIL_MEMORY(err);
    for (const char *const *key = inherited_keys; *key; key++) {
        json_t *value = json_object_get(saved, *key);
        if (!is_unset(value)) json_put(config->generation, *key, json_incref(value), &status, err);
    }
    json_decref(saved);
    return status;
}

static void add_once(json_t *ids, json_int_t id, moiety_status *status, moiety_error *err)
{
    for (size_t i = 0; i < json_array_size(ids); i++) {
        if (json_integer_value(json_array_get(ids, i)) == id) return;
    }
    json_append(ids, json_integer(id), status, err);
}

/* The model's own ids stay first, since the first can be the one that ends records. */
static moiety_status list_end_ids(json_t *ids, const model_config *config, const model_spec *spec,
                                  int64_t end, moiety_error *err)
{
    moiety_status status = ids ? MOIETY_OK : FAIL_MEMORY(err);
    for (int i = 0; i < spec->end_count; i++)
        json_append(ids, json_integer(spec->end_ids[i]), &status, err);
    const json_t *typed = json_object_get(config->typed, "eos_token_id")
                              ? json_object_get(config->values, "eos_token_id")
                              : NULL;
    if (json_is_integer(typed)) add_once(ids, json_integer_value(typed), &status, err);
    for (size_t i = 0; i < json_array_size(typed); i++)
        add_once(ids, json_integer_value(json_array_get(typed, i)), &status, err);
    if (end >= 0) add_once(ids, end, &status, err);
    if (status || json_array_size(ids) <= MAX_END_IDS) return status;
    return REFUSE(err,
                  "with the tokenizer's end token, the model has more than the limit of %d ids in "
                  "eos_token_id; remove some from " GENERATION_CONFIG " or config.json",
                  MAX_END_IDS);
}

moiety_status config_stop_at(model_config *config, const model_spec *spec, int64_t end,
                             moiety_error *err)
{
    if (end >= spec->vocab) end = -1;
    json_t *ids = json_array();
    moiety_status status = list_end_ids(ids, config, spec, end, err);
    const size_t count = json_array_size(ids);
    const bool changes = count > (size_t)spec->end_count ||
                         (end >= 0 && !json_object_get(config->generation, "eos_token_id"));
    if (!status && changes && !config->generation)
        status = start_generation_config(config, spec, err);
    if (changes)
        json_put(config->generation, "eos_token_id",
                 json_incref(count == 1 ? json_array_get(ids, 0) : ids), &status, err);
    json_decref(ids);
    return status;
}
