/* Writing the ranks, scales and targets in adapter_config.json.
 *
 * PEFT converts per-expert keys to its fused form as it loads them. It then gives the fused gate
 * and up projection twice the rank and twice the alpha, which keeps the scale. */
#include "checkpoint/adapter_config.h"

#include "model/lora.h"

#include <math.h>
#include <stdio.h>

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
    const moe_parts *parts = &t->spec.family->moe;
    return lacks_down || parts->saves_stacked || parts->fuses_adapters;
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
static bool is_uniform_by_name(const param_table *t, const param_decl *matrix, int part,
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
    bool wants_layer = !is_uniform_by_name(w->table, matrix, part, false);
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

tensor_name experts_target_name(const param_table *t, const param_decl *matrix, int part)
{
    const int64_t entry = matrix->tensors.begin + part;
    const tensor_name first = module_of(param_name(t, entry, NAME_UNSTACKED));
    tensor_name name = module_of(param_name(t, entry, NAME_STATE_DICT));
    const size_t length = strlen(name.text);
    snprintf(name.text + length, sizeof name.text - length, ".%s", last_component(&first));
    return name;
}

static void add_target(const config_writer *w, const param_decl *matrix, int part)
{
    const param_table *t = w->table;
    const tensor_name loaded = param_name_pattern(t, matrix, part, NAME_STATE_DICT),
                      unstacked = module_of(param_name_pattern(t, matrix, part, NAME_UNSTACKED));
    const tensor_name full = fill_name_pattern(loaded.text, matrix->module.layer, 0);
    const bool is_expert = matrix->experts > 0;
    if (is_expert ? w->fuses : matrix->projection == PROJECTION_ROUTER) {
        const bool in_all_layers = is_expert && is_uniform_by_name(t, matrix, part, false);
        json_object_object_add(w->parameters,
                               in_all_layers ? strstr(full.text, "experts.") : full.text, NULL);
        add_pattern(w, matrix, part, loaded, 1);
        return;
    }
    /* A bare name such as down_proj would make PEFT convert the fused experts too. */
    const bool is_bare = is_uniform_by_name(t, matrix, part, true) &&
                         !(w->fuses && matrix->projection == PROJECTION_MLP);
    json_object_object_add(w->modules,
                           is_bare     ? last_component(&unstacked)
                           : is_expert ? experts_target_name(t, matrix, part).text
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

/* PEFT saves a module with all that is inside it, and cannot save an inner module again. */
static void add_saved_module(json_object *modules, tensor_name module)
{
    const char *key;
    const json_object *unused;
    JSON_FOREACH (modules, key, unused) {
        if (is_in_module(module.text, key)) return;
    }
    json_object *before = json_copy(modules);
    JSON_FOREACH (before, key, unused) {
        if (is_in_module(key, module.text)) json_remove(modules, key);
    }
    json_object_put(before);
    json_object_object_add(modules, module.text, NULL);
}

static json_object *config_of(const param_table *t, const base_identity *base)
{
    const config_writer w = {.table = t,
                             .fuses = adapter_fuses_experts(t),
                             .usual = *lora_usual_pair(t),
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
        if (!t->entries[i].frozen && params_stacked_with(t, i).begin == i)
            add_saved_module(w.saved_modules, module_of(param_name(t, i, NAME_STATE_DICT)));
    }
    const bool trains_tied = t->tied_embedding >= 0 && !t->entries[t->tied_embedding].frozen;
    json_object *modules = keys_as_list(w.modules);
    json_object *config = JSON_OBJECT(
        {"peft_type", json_object_new_string("LORA")},
        {"task_type", json_object_new_string("CAUSAL_LM")},
        {BASE_NAME_KEY, *base->name.text ? json_lossy_string(base->name.text) : NULL},
        {"r", json_object_new_int64(w.usual.rank)}, {"lora_alpha", number_as_json(w.usual.alpha)},
        {"rank_pattern", w.ranks}, {"alpha_pattern", w.alphas},
        {"target_modules", modules ? modules : json_object_new_array()},
        {"target_parameters", keys_as_list(w.parameters)},
        {"modules_to_save", keys_as_list(w.saved_modules)},
        {"lora_dropout", json_object_new_double(0)}, {"bias", json_object_new_string("none")},
        {"inference_mode", json_object_new_boolean(true)});
    /* A vision tower has modules such as q_proj too. */
    if (t->has_wrapped_modules)
        json_object_object_add(config, "exclude_modules",
                               json_object_new_string("(?!model\\.language_model\\.|lm_head).*"));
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
