/* Matching the names of modules against the targets and patterns in adapter_config.json, by PEFT's
 * rules. */
#include "checkpoint/adapter_config.h"

#include "model/lora.h"

#include <math.h>
#include <stdlib.h>

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

static bool regex_matches(const pcre2_code *regex, pcre2_match_data *data, const char *name)
{
    return name && pcre2_match(regex, (PCRE2_SPTR)name, PCRE2_ZERO_TERMINATED, 0, PCRE2_ANCHORED,
                               data, NULL) >= 0;
}

/* Matches the regular expression `start` and then `key` against the whole of either name. */
static moiety_status key_matches(bool *matches, const char *start, const char *key,
                                 const char *parameter, const char *module, moiety_error *err)
{
    char *text = text_format("%s(%s)$", start, key);
    int problem = PCRE2_ERROR_HEAP_FAILED;
    PCRE2_SIZE offset;
    pcre2_code *regex =
        text ? pcre2_compile((PCRE2_SPTR)text, PCRE2_ZERO_TERMINATED, 0, &problem, &offset, NULL)
             : NULL;
    pcre2_match_data *data = regex ? pcre2_match_data_create(1, NULL) : NULL;
    *matches =
        data && (regex_matches(regex, data, parameter) || regex_matches(regex, data, module));
    const moiety_status status =
        data ? MOIETY_OK
        : regex || problem == PCRE2_ERROR_HEAP_FAILED
            ? FAIL_MEMORY(err)
            : REFUSE(err, "'%.200s' is not a regular expression; correct it", key);
    pcre2_match_data_free(data);
    pcre2_code_free(regex);
    free(text);
    return status;
}

/* The first key that matches counts. PEFT's default for both r and lora_alpha is 8. */
static moiety_status look_up(double *number, const json_object *config, const char *default_key,
                             const char *patterns_key, const char *parameter, const char *module,
                             moiety_error *err)
{
    const json_object *chosen = json_object_object_get(config, default_key), *value;
    moiety_status status = MOIETY_OK;
    bool matches = false;
    const char *key;
    JSON_FOREACH (json_object_object_get(config, patterns_key), key, value) {
        if (status || matches) break;
        status = key_matches(&matches, "(.*\\.)?", key, parameter, module, err);
        if (matches) chosen = value;
    }
    if (status == MOIETY_BAD_INPUT) error_prefix(err, "%s", patterns_key);
    *number = chosen ? json_as_double(chosen) : 8;
    if (status || !chosen || json_is_number(chosen)) return status;
    return REFUSE(err, "%s has %s; use a number", matches ? patterns_key : default_key,
                  json_quote(chosen).text);
}

moiety_status adapter_config_look_up(lora_pair *pair, const peft_folder *a, const char *parameter,
                                     const char *module, moiety_error *err)
{
    double rank, alpha = 0;
    moiety_status status = look_up(&rank, a->config, "r", "rank_pattern", parameter, module, err);
    if (!status)
        status = look_up(&alpha, a->config, "lora_alpha", "alpha_pattern", parameter, module, err);
    if (!status && (rank < 1 || rank > MAX_LORA_RANK || rank != floor(rank)))
        status = REFUSE(err, "r or rank_pattern gives %s the rank %g; use 1 to %d",
                        module ? module : parameter, rank, MAX_LORA_RANK);
    if (status) {
        error_prefix(err, "%s", path_join(a->folder.text, ADAPTER_CONFIG).text);
        return status;
    }
    const bool is_stabilized = json_is_true(json_object_object_get(a->config, "use_rslora"));
    *pair = (lora_pair){.rank = (int64_t)rank, .alpha = is_stabilized ? alpha * sqrt(rank) : alpha};
    return MOIETY_OK;
}

/* A string is a regular expression for the whole name, and a list has ends of names. */
static moiety_status names_match(bool *matches, const json_object *names, const char *module,
                                 moiety_error *err)
{
    const char *regex = json_as_string(names);
    if (regex) return key_matches(matches, "", regex, NULL, module, err);
    *matches = false;
    for (size_t i = 0; i < json_item_count(names); i++) {
        const char *name = json_as_string(json_item(names, i));
        *matches |= name && name_ends_with_glob(module, name);
    }
    return MOIETY_OK;
}

static bool is_layer_transformed(const peft_folder *a, int32_t layer)
{
    const json_object *layers = json_object_object_get(a->config, "layers_to_transform");
    if (json_is_number(layers)) return json_as_int(layers) == layer;
    bool found = json_item_count(layers) == 0;
    for (size_t i = 0; i < json_item_count(layers); i++)
        found |= json_as_int(json_item(layers, i)) == layer;
    return found;
}

moiety_status adapter_config_check_target(const peft_folder *a, const char *module, int32_t layer,
                                          moiety_error *err)
{
    const json_object *targets = json_object_object_get(a->config, "target_modules");
    const char *word = json_as_string(targets);
    bool is_target = !targets || (word && strcmp(word, "all-linear") == 0), is_excluded = false;
    moiety_status status = is_target ? MOIETY_OK : names_match(&is_target, targets, module, err);
    if (!status)
        status = names_match(&is_excluded, json_object_object_get(a->config, "exclude_modules"),
                             module, err);
    const char *key = !is_target                        ? "target_modules"
                      : is_excluded                     ? "exclude_modules"
                      : !is_layer_transformed(a, layer) ? "layers_to_transform"
                                                        : NULL;
    if (!status && key)
        status =
            REFUSE(err,
                   "%s leaves out %s, which has factors in the adapter; restore the config, or "
                   "load the adapter with PEFT and save it again without those factors",
                   key, module);
    if (status) error_prefix(err, "%s", path_join(a->folder.text, ADAPTER_CONFIG).text);
    return status;
}
