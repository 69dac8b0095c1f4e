/* Reads the sampling settings of generation_config.json, and sets its EOS ids, at which a saved
 * model stops generating. */
#include "config/keys.h"
#include "config/wrapper_config.h"

#include <math.h>

/* If a model has no generation config, transformers takes these keys from config.json. */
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

static void create_generation_config(model_config *config, const model_spec *spec)
{
    json_object *saved = config_for_saving(config, spec);
    config->generation = json_object_new_object();
    for (const char *const *key = inherited_keys; *key; key++) {
        json_object *value = json_object_object_get(saved, *key);
        if (!value)
            value = json_object_object_get(json_object_object_get(saved, TEXT_CONFIG), *key);
        if (value) json_object_object_add(config->generation, *key, json_object_get(value));
    }
    json_object_put(saved);
}

static void append_unique(json_object *ids, int64_t id)
{
    for (size_t i = 0; i < json_item_count(ids); i++) {
        if (json_as_int(json_item(ids, i)) == id) return;
    }
    json_object_array_add(ids, json_object_new_int64(id));
}

/* Appends all EOS ids to `ids`. The model's own ids stay first, because the first id can be the one
 * that is appended to each training record. */
static moiety_status list_eos_ids(json_object *ids, const model_config *config,
                                  const model_spec *spec, const json_object *added,
                                  moiety_error *err)
{
    for (int i = 0; i < spec->end_count; i++)
        json_object_array_add(ids, json_object_new_int64(spec->end_ids[i]));
    const json_object *overridden = json_has(config->overrides, "eos_token_id")
                                        ? json_object_object_get(config->values, "eos_token_id")
                                        : NULL;
    if (json_object_is_type(overridden, json_type_int)) append_unique(ids, json_as_int(overridden));
    for (size_t i = 0; i < json_item_count(overridden); i++)
        append_unique(ids, json_as_int(json_item(overridden, i)));
    for (size_t i = 0; i < json_item_count(added); i++)
        append_unique(ids, json_as_int(json_item(added, i)));
    if (json_item_count(ids) <= MAX_END_IDS) return MOIETY_OK;
    return REFUSE(err,
                  "with the tokenizer's EOS token, the model has more than the limit of %d ids in "
                  "eos_token_id; remove some from " GENERATION_CONFIG " or config.json",
                  MAX_END_IDS);
}

moiety_status config_add_eos_ids(model_config *config, const model_spec *spec,
                                 const int64_t *eos_ids, size_t eos_count, moiety_error *err)
{
    json_object *ids = json_object_new_array(), *added = json_object_new_array();
    for (size_t i = 0; i < eos_count; i++) {
        if (eos_ids[i] >= 0 && eos_ids[i] < spec->vocab) append_unique(added, eos_ids[i]);
    }
    const moiety_status status = list_eos_ids(ids, config, spec, added, err);
    const size_t count = json_item_count(ids);
    const bool changes = count > (size_t)spec->end_count ||
                         (json_item_count(added) && !json_has(config->generation, "eos_token_id"));
    if (!status && changes && !config->generation) create_generation_config(config, spec);
    if (!status && changes)
        json_object_object_add(config->generation, "eos_token_id",
                               json_object_get(count == 1 ? json_item(ids, 0) : ids));
    json_object_put(ids);
    json_object_put(added);
    return status;
}

/* ---- Sampling ---- */

typedef struct {
    const char *key;
    double fallback, least, most;
    bool is_integer;
} sampling_key_rule;

typedef struct {
    const json_object *values;
    const char *file;
    moiety_status status;
    moiety_error *err;
} sampling_reader;

/* As in transformers, null stands for the default. */
static double read_sampling_key(sampling_reader *r, sampling_key_rule rule)
{
    const json_object *value = json_object_object_get(r->values, rule.key);
    const double number = json_as_double(value);
    if (!value || r->status) return rule.fallback;
    if (json_is_number(value) && number >= rule.least && number <= rule.most &&
        (!rule.is_integer || number == floor(number)))
        return number;
    r->status = REFUSE(r->err, "%s: %s is %s; use %s from %.10g to %.10g", r->file, rule.key,
                       json_quote(value).text, rule.is_integer ? "an integer" : "a number",
                       rule.least, rule.most);
    return rule.fallback;
}

moiety_status config_read_sampling(const model_config *config, bool do_sample, moiety_sampling *s,
                                   moiety_error *err)
{
    sampling_reader r = {config->generation ? config->generation : config->values,
                         config->generation ? GENERATION_CONFIG : "config.json", .err = err};
    const json_object *flag = json_object_object_get(r.values, "do_sample");
    if (flag && !json_object_is_type(flag, json_type_boolean))
        return REFUSE(err, "%s: do_sample is %s; use true or false", r.file, json_quote(flag).text);
    const double max_tokens =
        read_sampling_key(&r, (sampling_key_rule){"max_new_tokens", 0, 1, INT32_MAX, true});
    if (max_tokens != 0) s->max_tokens = (int64_t)max_tokens;
    s->repetition_penalty =
        read_sampling_key(&r, (sampling_key_rule){"repetition_penalty", 1, 1e-3, 1e3});
    s->temperature = s->top_p = s->min_p = 0;
    s->top_k = 0;
    if (!do_sample && !json_is_true(flag)) return r.status;
    s->temperature = read_sampling_key(&r, (sampling_key_rule){"temperature", 1, 0, 1e6});
    /* Files that were written for vLLM turn top-k off with -1. */
    s->top_k = (int64_t)fmax(
        read_sampling_key(&r, (sampling_key_rule){"top_k", 50, -1, INT32_MAX, true}), 0);
    s->top_p = read_sampling_key(&r, (sampling_key_rule){"top_p", 1, 0, 1});
    if (s->top_p == 0) s->top_k = 1; /* transformers then keeps only the most likely token */
    s->min_p = read_sampling_key(&r, (sampling_key_rule){"min_p", 0, 0, 1});
    return r.status;
}
