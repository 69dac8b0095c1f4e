/* Reading and writing the ranks, scales and targets in adapter_config.json.
 *
 * PEFT converts per-expert keys to its fused form as it loads them. It then gives the fused gate
 * and up projection twice the rank and twice the alpha, which keeps the scale. */
#include "checkpoint/adapter_config.h"

#include "model/lora.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

/* ---- Reading ---- */

static bool regex_matches(const pcre2_code *regex, pcre2_match_data *data, const char *name)
{
    return name && pcre2_match(regex, (PCRE2_SPTR)name, PCRE2_ZERO_TERMINATED, 0, PCRE2_ANCHORED,
                               data, NULL) >= 0;
}

/* A pattern's key is a regular expression for the end of a name. */
static moiety_status key_matches(bool *matches, const char *key, const char *parameter,
                                 const char *module, moiety_error *err)
{
    char *text = text_format("(.*\\.)?(%s)$", key);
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
            : REFUSE(err, "the key '%.200s' is not a regular expression; correct it", key);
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
        status = key_matches(&matches, key, parameter, module, err);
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

/* ---- Writing ---- */

tensor_name inner_wrapper_of(tensor_name stacked)
{
    tensor_name name = module_of(stacked);
    const size_t length = strlen(name.text);
    snprintf(name.text + length, sizeof name.text - length, ".base_layer");
    return name;
}

/* vLLM wants per-expert keys from the families that save their experts apart. PEFT converts those
 * keys unless a layer's gate and up projections have adapters and its down projection has none. */
bool adapter_fuses_experts(const param_table *t)
{
    bool lacks_down = false;
    const param_decl *up = NULL;
    for (const param_decl *d = t->decls; d < t->decls + t->base_decl_count; d++) {
        if (d->projection != PROJECTION_EXPERTS) continue;
        if (d->pair_count && d->pairs->parts < d->parts) return false;
        lacks_down |= d->parts == 1 && up && up->pair_count && !d->pair_count;
        up = d;
    }
    return lacks_down || t->spec.family->moe.saves_stacked;
}

typedef struct {
    const param_table *table;
    bool fuses;
    lora_pair usual; /* what r and lora_alpha say */
    /* The keys of these objects are the items of the config's lists. */
    json_object *modules, *parameters, *saved_modules;
    json_object *ranks, *alphas;
} config_writer;

static json_object *number_as_json(double value)
{
    return value == floor(value) && fabs(value) < 0x1p53 ? json_object_new_int64((int64_t)value)
                                                         : json_object_new_double(value);
}

static bool pairs_are_alike(const lora_pair *a, const lora_pair *b)
{
    return a && b && a->rank == b->rank && a->alpha == b->alpha;
}

/* Returns whether every matrix with this part's last name has an adapter like this one. Unless
 * `anywhere`, only the same place in each layer counts. */
static bool all_namesakes_are_alike(const param_table *t, const param_decl *matrix, int part,
                                    bool anywhere)
{
    for (const param_decl *d = t->decls; d < t->decls + t->base_decl_count; d++) {
        for (int i = 0; d->projection && i < d->parts; i++) {
            if (strcmp(d->names[i], matrix->names[part]) != 0 ||
                (!anywhere && strcmp(d->prefix, matrix->prefix) != 0))
                continue;
            const lora_pair *other = lora_pair_of(d, i);
            if (anywhere ? !other : !pairs_are_alike(other, lora_pair_of(matrix, part)))
                return false;
        }
    }
    return true;
}

/* Adds a key to rank_pattern and alpha_pattern. The parentheses make it sort before the key that
 * PEFT adds for gate_up_proj, so that it still wins after PEFT has saved the config again. */
static void add_pattern(const config_writer *w, const param_decl *matrix, int part,
                        tensor_name pattern, int64_t multiple)
{
    const lora_pair *pair = lora_pair_of(matrix, part);
    if (pairs_are_alike(pair, &w->usual)) return;
    char regex[3 * sizeof pattern] = "(", *out = regex + 1;
    bool wants_layer = !all_namesakes_are_alike(w->table, matrix, part, false);
    for (const char *c = pattern.text; *c; c++) {
        const size_t room = (size_t)(regex + sizeof regex - out);
        out += *c != '#'     ? snprintf(out, room, *c == '.' ? "\\%c" : "%c", *c)
               : wants_layer ? snprintf(out, room, "%d", matrix->module.layer)
                             : snprintf(out, room, "\\d+");
        wants_layer &= *c != '#';
    }
    memcpy(out, ")", sizeof ")");
    json_object_object_add(w->ranks, regex, json_object_new_int64(multiple * pair->rank));
    json_object_object_add(w->alphas, regex, number_as_json((double)multiple * pair->alpha));
}

static const char *last_component(const tensor_name *name)
{
    return strrchr(name->text, '.') + 1;
}

static void add_target(const config_writer *w, const param_decl *matrix, int part)
{
    const param_table *t = w->table;
    const tensor_name loaded = param_name_pattern(t, matrix, part, NAME_STATE_DICT),
                      unstacked = module_of(param_name_pattern(t, matrix, part, NAME_UNSTACKED));
    const tensor_name full = fill_name_pattern(loaded.text, matrix->module.layer, 0);
    const bool is_expert = matrix->experts > 0;
    if (is_expert ? w->fuses : matrix->projection == PROJECTION_ROUTER) {
        const bool in_all_layers = is_expert && all_namesakes_are_alike(t, matrix, part, false);
        json_object_object_add(w->parameters,
                               in_all_layers ? strstr(full.text, "experts.") : full.text, NULL);
        add_pattern(w, matrix, part, loaded, 1);
        return;
    }
    /* A bare name such as down_proj would make PEFT convert the fused experts too. */
    const bool is_bare = all_namesakes_are_alike(t, matrix, part, true) &&
                         !(w->fuses && matrix->projection == PROJECTION_MLP);
    char name[2 * sizeof full];
    snprintf(name, sizeof name, "%s.%s", module_of(full).text, last_component(&unstacked));
    json_object_object_add(w->modules,
                           is_bare     ? last_component(&unstacked)
                           : is_expert ? name
                                       : module_of(full).text,
                           NULL);
    add_pattern(w, matrix, part, unstacked, 1);
    if (is_expert) add_pattern(w, matrix, part, loaded, matrix->parts);
}

/* Takes ownership of `set`. An empty list is null, as PEFT writes it. */
static json_object *keys_as_list(json_object *set)
{
    json_object *list = json_key_count(set) ? json_object_new_array() : NULL;
    const char *key;
    const json_object *value;
    JSON_FOREACH (set, key, value) json_object_array_add(list, json_object_new_string(key));
    json_object_put(set);
    return list;
}

static json_object *config_of(const param_table *t, const base_identity *base)
{
    const lora_pair *dense = lora_first_pair(t, false);
    const config_writer w = {.table = t,
                             .fuses = adapter_fuses_experts(t),
                             .usual = dense ? *dense : *lora_first_pair(t, true),
                             .modules = json_object_new_object(),
                             .parameters = json_object_new_object(),
                             .saved_modules = json_object_new_object(),
                             .ranks = json_object_new_object(),
                             .alphas = json_object_new_object()};
    for (const param_decl *d = t->decls; d < t->decls + t->base_decl_count; d++) {
        for (int part = 0; part < d->parts; part++) {
            if (lora_pair_of(d, part)) add_target(&w, d, part);
        }
    }
    for (int64_t i = 0; i < t->base_count; i++) {
        if (!t->entries[i].frozen)
            json_object_object_add(w.saved_modules,
                                   module_of(param_name(t, i, NAME_STATE_DICT)).text, NULL);
    }
    const bool trains_tied = t->tied_embedding >= 0 && !t->entries[t->tied_embedding].frozen;
    json_object *modules = keys_as_list(w.modules);
    json_object *config = JSON_OBJECT(
        {"peft_type", json_object_new_string("LORA")},
        {"task_type", json_object_new_string("CAUSAL_LM")},
        {"base_model_name_or_path", *base->name.text ? json_lossy_string(base->name.text) : NULL},
        {"r", json_object_new_int64(w.usual.rank)}, {"lora_alpha", number_as_json(w.usual.alpha)},
        {"rank_pattern", w.ranks}, {"alpha_pattern", w.alphas},
        {"target_modules", modules ? modules : json_object_new_array()},
        {"target_parameters", keys_as_list(w.parameters)},
        {"modules_to_save", keys_as_list(w.saved_modules)},
        {"lora_dropout", json_object_new_double(0)}, {"bias", json_object_new_string("none")},
        {"inference_mode", json_object_new_boolean(true)});
    if (trains_tied)
        json_object_object_add(config, "ensure_weight_tying", json_object_new_boolean(true));
    return config;
}

moiety_status adapter_config_write(const char *folder, const param_table *t,
                                   const base_identity *base, moiety_error *err)
{
    json_object *config = config_of(t, base),
                *record = base_record_to_json(base, t->quantized_type);
    moiety_status status = json_write_file(config, path_join(folder, ADAPTER_CONFIG).text, err);
    if (!status) status = json_write_file(record, path_join(folder, BASE_RECORD).text, err);
    json_object_put(config);
    json_object_put(record);
    return status;
}
