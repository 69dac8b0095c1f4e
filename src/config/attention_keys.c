/* Reads the config keys for attention: the heads, the sliding window and RoPE. */
#include "config/keys.h"

#include <math.h>
#include <string.h>

enum { MAX_HEADS = 4096 };

static void read_heads(key_reader *r, model_spec *spec)
{
    attention_spec *a = &spec->attention;
    a->heads = key_size(r, "num_attention_heads", MAX_HEADS);
    a->kv_heads =
        key_integer_or(r, note_if_defaulted(r, "num_key_value_heads"), 1, MAX_HEADS, a->heads);
    REQUIRE(r, a->heads % a->kv_heads == 0, "num_key_value_heads",
            ", which does not divide num_attention_heads, %lld; use a divisor, such as 1 or %lld",
            (long long)a->heads, (long long)a->heads);
    REQUIRE(r, !spec->family->attention.heads_divide_width || spec->width % a->heads == 0,
            "num_attention_heads",
            ", and in transformers' %s it must divide hidden_size, %lld; use a divisor",
            spec->family->model_type, (long long)spec->width);

    a->head_dim = key_integer_or(r, "head_dim", 2, MAX_HEAD_DIM, spec->width / a->heads);
    const bool usable = a->head_dim >= 2 && a->head_dim <= MAX_HEAD_DIM && a->head_dim % 2 == 0;
    if (!key_value(r, "head_dim"))
        REQUIRE(r, usable, "num_attention_heads",
                ", so head_dim is %lld for a hidden_size of %lld, but RoPE rotates pairs of "
                "dimensions; set head_dim to an even number up to %d",
                (long long)a->head_dim, (long long)spec->width, MAX_HEAD_DIM);
    REQUIRE(r, usable, "head_dim", ", but RoPE rotates pairs of dimensions; use an even number");
    REQUIRE(r,
            spec->attention.qk_norm != QK_NORM_ALL_HEADS || a->heads * a->head_dim == spec->width,
            "head_dim",
            ", but in %s, num_attention_heads * head_dim must equal hidden_size; leave it out",
            spec->family->model_type);
    a->scale = spec->family->multipliers ? (float)key_number(r, "attention_multiplier", 0)
                                         : 1 / sqrtf((float)a->head_dim);
}

static bool has_window_by_default(window_rule rule, int64_t layer, int64_t max_window_layers)
{
    if (rule == WINDOW_LAYERS_FROM_MAX) return layer >= max_window_layers;
    return layer % 2 == 0 && layer < max_window_layers;
}

static void read_layer_types(key_reader *r, model_spec *spec)
{
    const json_object *types = key_given(r, "layer_types");
    const int64_t max_window_layers = key_integer(r, "max_window_layers", 0, INT32_MAX);
    for (int64_t layer = 0; layer < spec->layers; layer++) {
        const json_object *type = json_item(types, (size_t)layer);
        const bool has_window =
            types ? string_equals(type, "sliding_attention")
                  : has_window_by_default(spec->family->attention.window, layer, max_window_layers);
        if (!has_window) spec->layer_flags[layer] |= LAYER_NO_WINDOW;
        if (!types) continue;
        REQUIRE(r,
                json_item_count(types) == (size_t)spec->layers &&
                    (has_window || string_equals(type, "full_attention")),
                "layer_types",
                "; give full_attention or sliding_attention for each of the %lld layers, or null",
                (long long)spec->layers);
        REQUIRE(r, !has_window || spec->attention.window, "layer_types",
                ", but there is no window; set use_sliding_window and sliding_window");
    }
}

static void read_windows(key_reader *r, model_spec *spec)
{
    const attention_parts *parts = &spec->family->attention;
    if (parts->window != WINDOW_NONE && key_enables_part(r, (part_switch){true, parts->window_key}))
        spec->attention.window = key_integer_or(r, "sliding_window", 1, INT32_MAX, 0);
    if (family_has_layer_types(spec->family)) {
        read_layer_types(r, spec);
        return;
    }
    const char *supported_type = spec->attention.window ? "sliding_attention" : "full_attention";
    const json_object *types = key_given(r, "layer_types");
    for (size_t i = 0; i < json_item_count(types); i++)
        REQUIRE(r, string_equals(json_item(types, i), supported_type), "layer_types",
                ", but every layer of this %s has %s; mixed layer types are not "
                "supported in this family, so remove the key if that is what you want",
                spec->family->model_type, supported_type);
}

/* Reads the number `name` from the RoPE settings under `key`. It must exceed `lower_bound`. */
static double rope_number(key_reader *r, const char *key, const char *name, double lower_bound)
{
    const json_object *value = json_object_object_get(key_given(r, key), name);
    const bool valid = json_as_double(value) > lower_bound && json_as_double(value) <= INT32_MAX;
    REQUIRE(r, valid, key, "; give its %s as a number above %g", name, lower_bound);
    return valid ? json_as_double(value) : lower_bound + 1;
}

static void read_llama3(key_reader *r, const char *key, rope_spec *rope)
{
    static const char original[] = "original_max_position_embeddings";
    rope->low_freq_factor = rope_number(r, key, "low_freq_factor", 0);
    rope->high_freq_factor = rope_number(r, key, "high_freq_factor", rope->low_freq_factor);
    if (key_is_given(r, original) || !json_has(key_given(r, key), original))
        rope->original_length = key_integer(
            r, key_is_given(r, original) ? original : "max_position_embeddings", 1, INT32_MAX);
    else
        rope->original_length = (int64_t)ceil(rope_number(r, key, original, 0));
}

static void check_rope_keys(key_reader *r, const char *key, rope_kind kind)
{
    static const struct {
        const char *name;
        rope_kind min_kind;
    } known[] = {{"rope_type"},
                 {"type"},
                 {"rope_theta"},
                 {"partial_rotary_factor"},
                 {"factor", ROPE_LINEAR},
                 {"low_freq_factor", ROPE_LLAMA3},
                 {"high_freq_factor", ROPE_LLAMA3},
                 {"original_max_position_embeddings"}};
    const char *name;
    const json_object *value;
    JSON_FOREACH (key_given(r, key), name, value) {
        size_t i = 0;
        while (i < COUNT_OF(known) && strcmp(name, known[i].name) != 0) i++;
        REQUIRE(r, !value || (i < COUNT_OF(known) && known[i].min_kind <= kind), key,
                ", but the rope_type %s has no %.200s; remove it, or name the type that it is for",
                rope_type_name(kind), name);
    }
}

static void read_rope(key_reader *r, model_spec *spec)
{
    rope_spec *rope = &spec->attention.rope;
    const char *key = key_given(r, "rope_scaling") ? "rope_scaling" : "rope_parameters";
    const json_object *settings = key_given(r, key);
    const char *type_key = json_has(settings, "rope_type") ? "rope_type" : "type";
    const json_object *type = json_object_object_get(settings, type_key);
    REQUIRE(r, !settings || json_object_is_type(settings, json_type_object), key,
            "; use {...}, or null");
    for (rope_kind kind = ROPE_LINEAR; kind <= ROPE_LLAMA3; kind++) {
        if (string_equals(type, rope_type_name(kind))) rope->kind = kind;
    }
    REQUIRE(r, !json_has(settings, type_key) || string_equals(type, rope_type_name(rope->kind)),
            key, "; this version supports the rope_type default, linear or llama3, and not %s",
            json_quote(type).text);
    check_rope_keys(r, key, rope->kind);
    rope->theta = key_number(r, "rope_theta", 1);
    if (rope->kind != ROPE_DEFAULT) rope->factor = rope_number(r, key, "factor", 0);
    if (rope->kind == ROPE_LLAMA3) read_llama3(r, key, rope);

    static const char partial[] = "partial_rotary_factor";
    const double fraction = !key_value(r, partial) ? 1 : key_number(r, partial, 0);
    REQUIRE(r, fraction == 1 || spec->family->attention.partial_rope, partial,
            ", but %s applies RoPE to all dimensions of a head; remove it",
            spec->family->model_type);
    rope->width = (int64_t)((double)spec->attention.head_dim * fmin(fraction, 1));
    REQUIRE(r, fraction <= 1 && rope->width > 0, partial,
            "; use a value of at most 1 that covers at least one dimension of a head");
}

void describe_attention(key_reader *r, model_spec *spec)
{
    const attention_parts *parts = &spec->family->attention;
    if (key_enables_part(r, (part_switch){true, parts->qk_norm_key}))
        spec->attention.qk_norm = parts->qk_norm;
    spec->attention.qkv_bias = key_enables_part(r, parts->qkv_bias);
    spec->attention.out_bias = key_enables_part(r, parts->out_bias);
    read_heads(r, spec);
    read_windows(r, spec);
    read_rope(r, spec);
    spec->attention.dropout = key_dropout_rate(r, "attention_dropout");
    REQUIRE(r, !parts->clips_qkv || !key_value(r, "clip_qkv"), "clip_qkv",
            ", which this version does not support; set it to null");
    REQUIRE(r, !json_is_false(key_given(r, "is_causal")), "is_causal",
            ", but these models predict the next token; remove it");
}
