/* Reads which kind of token mixer each layer has, and passes each kind's keys to its functions. */
#include "config/mixer_keys.h"

static const mixer_keys *const keys_of[MIXER_KIND_COUNT] = {
    [MIXER_ATTENTION] = &attention_keys,
    [MIXER_LATENT] = &latent_keys,
    [MIXER_DELTA_NET] = &delta_net_keys,
};

const char *const layer_type_names[LAYER_TYPE_COUNT] = {"full_attention", "sliding_attention",
                                                        "linear_attention"};

static bool has_linear_layers(const family *f)
{
    return f->layer_types.pattern == LINEAR_BETWEEN_INTERVAL;
}

static bool uses(const family *f, mixer_kind kind)
{
    return !f || kind == f->layer_types.mixer ||
           (has_linear_layers(f) && kind == f->layer_types.linear_mixer);
}

/* Whether the pattern gives a layer its other type than full attention. */
static bool is_not_full(key_reader *r, layer_pattern pattern, int64_t layer)
{
    switch (pattern) {
    case FULL_ALL: return false;
    case SLIDING_ALL: return true;
    case SLIDING_EVEN_BELOW_MAX:
        return layer < key_integer(r, "max_window_layers", 0, INT32_MAX) && layer % 2 == 0;
    case SLIDING_FROM_MAX: return layer >= key_integer(r, "max_window_layers", 0, INT32_MAX);
    case SLIDING_EVEN: return layer % 2 == 0;
    case SLIDING_FIVE_OF_SIX: return layer % 6 != 5;
    default: return (layer + 1) % key_integer(r, "full_attention_interval", 1, INT32_MAX) != 0;
    }
}

static bool is_listed_as_not_full(key_reader *r, const model_spec *spec, layer_type other,
                                  int64_t layer)
{
    const json_object *types = key_given(r, "layer_types"), *type = json_item(types, (size_t)layer);
    const bool is_other = string_equals(type, layer_type_names[other]);
    REQUIRE(r,
            json_item_count(types) == (size_t)spec->layers &&
                (is_other || string_equals(type, layer_type_names[LAYER_FULL])),
            "layer_types", "; give full_attention or %s for each of the %lld layers, or null",
            layer_type_names[other], (long long)spec->layers);
    return is_other;
}

static void check_uniform_list(key_reader *r, const model_spec *spec)
{
    const char *supported_type = layer_type_names[spec->layer_types[0]];
    const json_object *types = key_given(r, "layer_types");
    for (size_t i = 0; i < json_item_count(types); i++)
        REQUIRE(r, string_equals(json_item(types, i), supported_type), "layer_types",
                ", but every layer of this %s has %s; mixed layer types are not "
                "supported in this family, so remove the key if that is what you want",
                spec->family->model_type, supported_type);
}

static int64_t read_window(key_reader *r, const family *f)
{
    const layer_type_parts *parts = &f->layer_types;
    if (parts->pattern == FULL_ALL || has_linear_layers(f)) return 0;
    if (parts->pattern >= SLIDING_EVEN) return key_integer(r, "sliding_window", 1, INT32_MAX);
    if (!key_enables_part(r, (part_switch){true, parts->window_key})) return 0;
    return key_integer_or(r, "sliding_window", 1, INT32_MAX, 0);
}

static void read_layer_types(key_reader *r, model_spec *spec)
{
    const family *f = spec->family;
    const layer_type other = has_linear_layers(f) ? LAYER_LINEAR : LAYER_SLIDING;
    const bool is_listed = family_has_layer_types(f) && key_given(r, "layer_types");
    const int64_t window = spec->mixers[LAYER_SLIDING].attention.window = read_window(r, f);
    for (int64_t layer = 0; layer < spec->layers; layer++) {
        const bool is_other = is_listed ? is_listed_as_not_full(r, spec, other, layer)
                                        : is_not_full(r, f->layer_types.pattern, layer);
        const bool can_be_other = other == LAYER_LINEAR || window;
        REQUIRE(r, !is_listed || !is_other || can_be_other, "layer_types",
                ", but there is no window; set use_sliding_window and sliding_window");
        spec->layer_types[layer] = (uint8_t)(is_other && can_be_other ? other : LAYER_FULL);
    }
    if (f->layer_types.pattern == SLIDING_FIVE_OF_SIX)
        spec->layer_types[spec->layers - 1] = LAYER_FULL;
    if (!family_has_layer_types(f)) check_uniform_list(r, spec);
}

void describe_mixers(key_reader *r, model_spec *spec)
{
    read_layer_types(r, spec);
    for (mixer_kind kind = 0; kind < MIXER_KIND_COUNT; kind++) {
        if (uses(spec->family, kind)) keys_of[kind]->describe(r, spec);
    }
    REQUIRE(r, !json_is_false(key_given(r, "is_causal")), "is_causal",
            ", but these models predict the next token; remove it");
}

void add_mixer_settings(settings_sink *sink, const model_spec *spec)
{
    for (mixer_kind kind = 0; kind < MIXER_KIND_COUNT; kind++) {
        if (uses(spec->family, kind)) keys_of[kind]->add_settings(sink, spec);
    }
}

void write_mixer_keys(json_object *out, const model_spec *spec)
{
    for (mixer_kind kind = 0; kind < MIXER_KIND_COUNT; kind++) {
        if (uses(spec->family, kind) && keys_of[kind]->write_keys)
            keys_of[kind]->write_keys(out, spec);
    }
    /* transformers treats a Mistral config with this key as another family, whatever its value. */
    if (!family_has_layer_types(spec->family)) json_remove(out, "layer_types");
}
