/* Reads the head size, the KV heads and RoPE for each layer type. Published configs give the full
 * layers' sizes in two keys, and newer versions of transformers save `per_layer_config` instead. */
#include "config/layer_heads.h"

#include "config/mixer_keys.h"
#include "config/rope_keys.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define PER_LAYER "per_layer_config"
#define GLOBAL_HEAD_DIM "global_head_dim"
#define GLOBAL_KV_HEADS "num_global_key_value_heads"

typedef struct {
    int64_t head_dim, kv_heads;
} head_sizes;

/* Returns the sizes in one entry of per_layer_config, which replace those of `sizes`. */
static head_sizes read_entry(key_reader *r, const json_object *entry, head_sizes sizes,
                             int64_t heads)
{
    const char *key;
    const json_object *value;
    JSON_FOREACH (entry, key, value) {
        const bool is_head_dim = strcmp(key, "head_dim") == 0;
        const int64_t size = json_object_is_type(value, json_type_int) ? json_as_int(value) : 0;
        const bool is_valid =
            size > 0 && (is_head_dim ? size <= MAX_HEAD_DIM && size % 2 == 0 : heads % size == 0);
        REQUIRE(r, is_head_dim || strcmp(key, "num_key_value_heads") == 0, PER_LAYER,
                ", but only head_dim and num_key_value_heads can differ by layer; remove %.200s",
                key);
        REQUIRE(r, is_valid, PER_LAYER,
                "; give an even head_dim up to %d, and a num_key_value_heads that divides %lld",
                MAX_HEAD_DIM, (long long)heads);
        if (is_valid) *(is_head_dim ? &sizes.head_dim : &sizes.kv_heads) = size;
    }
    return sizes;
}

static void read_per_layer_config(key_reader *r, model_spec *spec)
{
    const attention_spec common = spec->mixers[LAYER_FULL].attention;
    const json_object *entries[MAX_LAYERS] = {0}, *all = key_given(r, PER_LAYER), *entry;
    const char *number;
    REQUIRE(r, !all || json_object_is_type(all, json_type_object), PER_LAYER, "; use {...}");
    JSON_FOREACH (all, number, entry) {
        char *end;
        const long long layer = strtoll(number, &end, 10);
        const bool is_valid = *number && !*end && layer >= 0 && layer < spec->layers &&
                              json_object_is_type(entry, json_type_object);
        REQUIRE(r, is_valid, PER_LAYER, "; map layers from 0 to %lld to {...}, and remove %.200s",
                (long long)spec->layers - 1, number);
        if (is_valid) entries[layer] = entry;
    }
    bool is_seen[LAYER_TYPE_COUNT] = {0};
    for (int64_t layer = 0; layer < spec->layers; layer++) {
        const layer_type type = spec->layer_types[layer];
        attention_spec *a = &spec->mixers[type].attention;
        const head_sizes own = read_entry(
            r, entries[layer], (head_sizes){common.head_dim, common.kv_heads}, common.heads);
        REQUIRE(r, !is_seen[type] || (own.head_dim == a->head_dim && own.kv_heads == a->kv_heads),
                PER_LAYER, ", but layer %lld differs from the other %s layers; make them equal",
                (long long)layer, layer_type_names[type]);
        is_seen[type] = true;
        a->head_dim = own.head_dim;
        a->kv_heads = own.kv_heads;
    }
}

static void read_global_keys(key_reader *r, attention_spec *full)
{
    full->head_dim = key_integer(r, GLOBAL_HEAD_DIM, 2, MAX_HEAD_DIM);
    REQUIRE(r, full->head_dim % 2 == 0, GLOBAL_HEAD_DIM,
            ", but RoPE rotates pairs of dimensions; use an even number");
    if (full->values != VALUES_FROM_KEYS) return;
    full->kv_heads = key_integer_or(r, GLOBAL_KV_HEADS, 1, MAX_HEADS, full->kv_heads);
    REQUIRE(r, full->heads % full->kv_heads == 0, GLOBAL_KV_HEADS,
            ", which does not divide num_attention_heads, %lld; use a divisor",
            (long long)full->heads);
}

static bool has_layers_of(const model_spec *spec, layer_type type)
{
    return memchr(spec->layer_types, (int)type, (size_t)spec->layers);
}

void describe_heads_by_layer_type(key_reader *r, model_spec *spec)
{
    attention_spec *full = &spec->mixers[LAYER_FULL].attention;
    if (key_flag_or(r, "attention_k_eq_v", false)) full->values = VALUES_FROM_KEYS;
    if (key_is_given(r, PER_LAYER)) {
        static const char *const replaced[] = {GLOBAL_HEAD_DIM, GLOBAL_KV_HEADS};
        for (size_t i = 0; i < COUNT_OF(replaced); i++)
            REQUIRE(r, !json_has(r->config->overrides, replaced[i]), replaced[i],
                    ", but the config has " PER_LAYER ", which replaces it; set that instead");
        read_per_layer_config(r, spec);
    } else {
        read_global_keys(r, full);
    }
    for (layer_type type = LAYER_FULL; type <= LAYER_SLIDING; type++) {
        attention_spec *a = &spec->mixers[type].attention;
        if (has_layers_of(spec, type))
            a->rope = read_rope_of_type(r, spec->family, a->head_dim, type);
    }
    const json_object *bidirectional = key_given(r, "use_bidirectional_attention");
    REQUIRE(r, !bidirectional || string_equals(bidirectional, "vision"),
            "use_bidirectional_attention",
            ", but these models predict the next token; use vision or null");
}

void add_full_layer_settings(settings_sink *sink, const model_spec *spec)
{
    const attention_spec *a = &spec->mixers[LAYER_FULL].attention;
    const setting all[] = {
        {"model." GLOBAL_HEAD_DIM, (double)a->head_dim, NO_DEFAULT, INTEGER, true},
        {"model." GLOBAL_KV_HEADS, (double)a->kv_heads, NO_DEFAULT, INTEGER, true},
        {"model.attention_k_eq_v", a->values == VALUES_FROM_KEYS, NO_DEFAULT, FLAG, true},
    };
    settings_add(sink, all, COUNT_OF(all));
    add_rope_settings(sink, "model.full_attention.", &a->rope, a->head_dim);
}

/* Every version of transformers reads the two global keys. They cannot give the full layers their
 * own number of KV heads without attention_k_eq_v, so only then is per_layer_config kept. */
void write_heads_by_layer_type(json_object *out, const model_spec *spec)
{
    const attention_spec *full = &spec->mixers[LAYER_FULL].attention;
    const bool has_own_kv_heads = full->kv_heads != spec->mixers[LAYER_SLIDING].attention.kv_heads;
    json_object_object_add(out, GLOBAL_HEAD_DIM, json_object_new_int64(full->head_dim));
    json_object_object_add(out, GLOBAL_KV_HEADS,
                           has_own_kv_heads ? json_object_new_int64(full->kv_heads) : NULL);
    json_remove(out, PER_LAYER);
    if (has_own_kv_heads && full->values != VALUES_FROM_KEYS) {
        json_object *entries = json_object_new_object();
        for (int64_t layer = 0; layer < spec->layers; layer++) {
            char number[24];
            snprintf(number, sizeof number, "%lld", (long long)layer);
            if (spec->layer_types[layer] == LAYER_FULL)
                json_object_object_add(
                    entries, number,
                    JSON_OBJECT({"head_dim", json_object_new_int64(full->head_dim)},
                                {"num_key_value_heads", json_object_new_int64(full->kv_heads)}));
        }
        json_object_object_add(out, PER_LAYER, entries);
    }
    /* The defaults' rope_parameters must not hide settings that were given under the old name. */
    json_object *old = json_object_get(json_object_object_get(out, "rope_scaling"));
    json_remove(out, "rope_scaling");
    if (old) json_object_object_add(out, "rope_parameters", old);
    for (layer_type type = LAYER_FULL; type <= LAYER_SLIDING; type++) {
        json_object *settings = json_object_object_get(
            json_object_object_get(out, "rope_parameters"), layer_type_names[type]);
        if (settings && has_layers_of(spec, type))
            complete_rope_of_type(settings, &spec->mixers[type].attention.rope);
    }
}
