/* Reads and writes a config's RoPE settings. */
#include "config/rope_keys.h"

#include "base/pinned_math.h"
#include "config/mixer_keys.h"

#include <string.h>

#define ORIGINAL_LENGTH "original_max_position_embeddings"
#define PARTIAL "partial_rotary_factor"

static const char *const type_names[ROPE_KIND_COUNT] = {"default", "linear", "llama3", "yarn",
                                                        "proportional"};

enum {
    LLAMA3 = 1 << ROPE_BY_PARTS,
    YARN = 1 << ROPE_YARN,
    ANY_TYPE = (1 << ROPE_KIND_COUNT) - 1,
    MROPE = 1 << ROPE_KIND_COUNT,
};

static const struct {
    const char *name;
    int types;
    bool is_saved_as_given; /* Otherwise it is written from the spec, if at all. */
} known_keys[] = {{"rope_type", ANY_TYPE},
                  {"type", ANY_TYPE},
                  {"rope_theta", ANY_TYPE},
                  {PARTIAL, ANY_TYPE},
                  {ORIGINAL_LENGTH, ANY_TYPE},
                  {"factor", ANY_TYPE & ~(1 << ROPE_DEFAULT)},
                  {"low_freq_factor", LLAMA3},
                  {"high_freq_factor", LLAMA3},
                  {"beta_fast", YARN},
                  {"beta_slow", YARN},
                  {"truncate", YARN},
                  {"attention_factor", YARN, true},
                  {"attn_factor", YARN, true}, /* vLLM reads it, and transformers does not */
                  {"mscale", YARN, true},
                  {"mscale_all_dim", YARN, true},
                  {"mrope_section", MROPE, true},
                  {"mrope_interleaved", MROPE, true}};

/* One object of settings. Errors name `key`, the config's key under which it lies. */
typedef struct {
    key_reader *r;
    const char *key;
    const json_object *settings;
} rope_reader;

static rope_reader find_settings(key_reader *r)
{
    const char *key = key_given(r, "rope_scaling") ? "rope_scaling" : "rope_parameters";
    const json_object *given = key_given(r, key);
    REQUIRE(r, !given || json_object_is_type(given, json_type_object), key, "; use {...}, or null");
    return (rope_reader){r, key, given ? given : json_object_object_get(r->defaults, key)};
}

static const json_object *value_of(rope_reader in, const char *name)
{
    return json_object_object_get(in.settings, name);
}

static double number_above(rope_reader in, const char *name, double lower_bound)
{
    const double number = json_as_double(value_of(in, name));
    const bool valid = number > lower_bound && number <= INT32_MAX;
    REQUIRE(in.r, valid, in.key, "; give its %s as a number above %g", name, lower_bound);
    return valid ? number : lower_bound + 1;
}

/* As in transformers, null and zero also stand for the fallback. */
static double positive_or(rope_reader in, const char *name, double fallback)
{
    const json_object *value = value_of(in, name);
    const bool is_unset = !value || (json_is_number(value) && json_as_double(value) == 0);
    return is_unset ? fallback : number_above(in, name, 0);
}

static rope_kind read_kind(rope_reader in, const family *f)
{
    const char *type_key = json_has(in.settings, "rope_type") ? "rope_type" : "type";
    const json_object *type = value_of(in, type_key);
    rope_kind kind = ROPE_KIND_COUNT - 1;
    while (kind > ROPE_DEFAULT && !string_equals(type, type_names[kind])) kind--;
    REQUIRE(in.r, !json_has(in.settings, type_key) || string_equals(type, type_names[kind]), in.key,
            "; this version supports the rope_type default, linear, llama3, yarn or proportional, "
            "and not %s",
            json_quote(type).text);

    const int types = 1 << kind | (f->attention.mrope ? MROPE : 0);
    const char *name;
    const json_object *value;
    JSON_FOREACH (in.settings, name, value) {
        size_t i = 0;
        while (i < COUNT_OF(known_keys) && strcmp(name, known_keys[i].name) != 0) i++;
        REQUIRE(in.r, !value || (i < COUNT_OF(known_keys) && known_keys[i].types & types), in.key,
                ", but the rope_type %s has no %.200s; remove it, or name the type that it is for",
                type_names[kind], name);
    }
    return kind;
}

/* The top-level key wins over the nested one, but only if all layers share the settings. */
static int64_t read_original_length(rope_reader in, bool is_shared)
{
    if (is_shared && key_is_given(in.r, ORIGINAL_LENGTH))
        return key_integer(in.r, ORIGINAL_LENGTH, 1, INT32_MAX);
    if (json_has(in.settings, ORIGINAL_LENGTH))
        return (int64_t)ceil(number_above(in, ORIGINAL_LENGTH, 0));
    return key_integer(in.r, "max_position_embeddings", 1, INT32_MAX);
}

static double yarn_magnitude(double factor, double mscale)
{
    return factor <= 1 ? 1 : 0.1 * mscale * pinned_log(factor) + 1;
}

static void read_yarn(rope_reader in, rope_spec *rope, bool is_shared)
{
    if (json_has(in.settings, "factor") && !value_of(in, "factor"))
        rope->factor = (double)key_integer(in.r, "max_position_embeddings", 1, INT32_MAX) /
                       (double)rope->original_length;
    else
        rope->factor = number_above(in, "factor", 0);
    rope->low_freq_factor = positive_or(in, "beta_slow", 1);
    rope->high_freq_factor = positive_or(in, "beta_fast", 32);

    const double mscale = positive_or(in, "mscale", 0), all = positive_or(in, "mscale_all_dim", 0);
    rope->attention_factor =
        value_of(in, "attention_factor") ? number_above(in, "attention_factor", 0)
        : mscale != 0 && all != 0
            ? yarn_magnitude(rope->factor, mscale) / yarn_magnitude(rope->factor, all)
            : yarn_magnitude(rope->factor, 1);

    const json_object *truncate = value_of(in, "truncate");
    REQUIRE(in.r, !truncate || json_object_is_type(truncate, json_type_boolean), in.key,
            "; give its truncate as true or false");
    rope->truncates = !json_has(in.settings, "truncate") || json_is_true(truncate);
    REQUIRE(in.r, rope->truncates || is_shared, in.key,
            ", but transformers ignores truncate in a layer type's settings; remove it");
    REQUIRE(in.r, rope->theta > 1 && rope->width % 2 == 0, in.key,
            ", but YaRN needs a rope_theta above 1, and an even number of rotated dimensions");
}

static void read_scaling(rope_reader in, rope_spec *rope, bool is_shared)
{
    if (rope->kind == ROPE_DEFAULT) return;
    if (rope->kind == ROPE_BY_PARTS || rope->kind == ROPE_YARN)
        rope->original_length = read_original_length(in, is_shared);
    if (rope->kind == ROPE_YARN) {
        read_yarn(in, rope, is_shared);
        return;
    }
    const bool is_unscaled = rope->kind == ROPE_PROPORTIONAL && !json_has(in.settings, "factor");
    rope->factor = is_unscaled ? 1 : number_above(in, "factor", 0);
    if (rope->kind != ROPE_BY_PARTS) return;
    rope->low_freq_factor = number_above(in, "low_freq_factor", 0);
    rope->high_freq_factor = number_above(in, "high_freq_factor", rope->low_freq_factor);
}

/* Applies RoPE to a fraction of a head, which the config gives under `key`. */
static void set_width(key_reader *r, const family *f, rope_spec *rope, int64_t head_dim,
                      const char *key, double fraction)
{
    const bool is_proportional = rope->kind == ROPE_PROPORTIONAL;
    REQUIRE(r, fraction == 1 || f->attention.partial_rope || is_proportional, key,
            ", but %s applies RoPE to all dimensions of a head; remove " PARTIAL, f->model_type);
    const int64_t rotated = (int64_t)((double)head_dim * fmin(fraction, 1));
    REQUIRE(r, fraction <= 1 && rotated > 0, key,
            "; use a value that covers at least one dimension of a head, and at most all");
    rope->width = is_proportional ? head_dim : rotated;
    rope->unrotated_pairs = is_proportional ? head_dim / 2 - rotated / 2 : 0;
}

rope_spec read_rope(key_reader *r, const family *f, int64_t head_dim)
{
    const rope_reader in = find_settings(r);
    rope_spec rope = {.kind = read_kind(in, f)};
    rope.theta = key_number(r, "rope_theta", 1);
    const char *width_key = f->attention.rope_width_key;
    if (width_key && key_given(r, width_key) && !key_is_given(r, PARTIAL))
        set_width(r, f, &rope, head_dim, width_key,
                  (double)key_integer(r, width_key, 1, head_dim) / (double)head_dim);
    else
        set_width(r, f, &rope, head_dim, PARTIAL,
                  key_value(r, PARTIAL) ? key_number(r, PARTIAL, 0) : 1);
    if (width_key && key_is_given(r, PARTIAL) && key_given(r, width_key) &&
        json_has(r->config->overrides, width_key))
        REQUIRE(r, json_as_int(key_given(r, width_key)) == rope.width - 2 * rope.unrotated_pairs,
                width_key, ", but the config has " PARTIAL ", which replaces it; set that instead");
    read_scaling(in, &rope, true);
    return rope;
}

rope_spec read_rope_of_type(key_reader *r, const family *f, int64_t head_dim, layer_type type)
{
    rope_reader in = find_settings(r);
    in.settings = value_of(in, layer_type_names[type]);
    REQUIRE(r, json_object_is_type(in.settings, json_type_object), in.key,
            ", but in %s each layer type has its own settings; give %s: {...} in it", f->model_type,
            layer_type_names[type]);
    rope_spec rope = {.kind = read_kind(in, f)};
    rope.theta = number_above(in, "rope_theta", 1);
    REQUIRE(r, !key_given(r, PARTIAL), PARTIAL,
            ", but in %s each layer type has its own settings; give it in rope_parameters",
            f->model_type);
    set_width(r, f, &rope, head_dim, in.key,
              json_has(in.settings, PARTIAL) ? number_above(in, PARTIAL, 0) : 1);
    read_scaling(in, &rope, false);
    return rope;
}

double yarn_score_factor(key_reader *r, const rope_spec *rope)
{
    const double all = positive_or(find_settings(r), "mscale_all_dim", 0);
    return all == 0 ? 1 : yarn_magnitude(rope->factor, all) * yarn_magnitude(rope->factor, all);
}

static void set_number(json_object *out, const char *key, double value)
{
    json_object_object_add(out, key, json_object_new_double(value));
}

static json_object *scaling_to_json(const rope_spec *rope, const json_object *given)
{
    json_object *out = JSON_OBJECT({"rope_type", json_object_new_string(type_names[rope->kind])});
    const bool is_yarn = rope->kind == ROPE_YARN;
    if (rope->kind != ROPE_DEFAULT) set_number(out, "factor", rope->factor);
    if (rope->kind == ROPE_BY_PARTS || is_yarn) {
        set_number(out, is_yarn ? "beta_slow" : "low_freq_factor", rope->low_freq_factor);
        set_number(out, is_yarn ? "beta_fast" : "high_freq_factor", rope->high_freq_factor);
        json_object_object_add(out, ORIGINAL_LENGTH, json_object_new_int64(rope->original_length));
    }
    if (is_yarn && !rope->truncates)
        json_object_object_add(out, "truncate", json_object_new_boolean(false));
    for (size_t i = 0; i < COUNT_OF(known_keys); i++) {
        const char *name = known_keys[i].name;
        const json_object *value = json_object_object_get(given, name);
        if (!value || !known_keys[i].is_saved_as_given) continue;
        json_object_object_add(out, name,
                               json_is_number(value) ? json_object_new_double(json_as_double(value))
                                                     : json_copy(value));
    }
    return out;
}

/* transformers 4 reads rope_theta and rope_scaling, and transformers 5 reads rope_parameters. */
void write_rope_keys(json_object *out, const rope_spec *rope)
{
    const json_object *given = json_object_object_get(out, "rope_scaling");
    json_object *settings =
        scaling_to_json(rope, given ? given : json_object_object_get(out, "rope_parameters"));
    json_remove(out, "rope_scaling");
    if (rope->kind != ROPE_DEFAULT)
        json_object_object_add(out, "rope_scaling", json_copy(settings));
    set_number(out, "rope_theta", rope->theta);
    set_number(settings, "rope_theta", rope->theta);
    json_object_object_add(out, "rope_parameters", settings);
}

void complete_rope_of_type(json_object *settings, const rope_spec *rope)
{
    if (!json_has(settings, "rope_type"))
        json_object_object_add(settings, "rope_type",
                               json_object_new_string(type_names[rope->kind]));
    if (rope->original_length && !json_has(settings, ORIGINAL_LENGTH))
        json_object_object_add(settings, ORIGINAL_LENGTH,
                               json_object_new_int64(rope->original_length));
}

void add_rope_settings(settings_sink *sink, const char *prefix, const rope_spec *rope,
                       int64_t head_dim)
{
    const setting all[] = {
        {"rope_theta", rope->theta, NO_DEFAULT, REAL},
        {"rope.factor", rope->factor, 0, REAL},
        {"rope.low_freq_factor", rope->low_freq_factor, 0, REAL},
        {"rope.high_freq_factor", rope->high_freq_factor, 0, REAL},
        {"rope." ORIGINAL_LENGTH, (double)rope->original_length, 0},
        {"rope.attention_factor", rope->attention_factor, 0, REAL},
        {"rope.truncate", rope->truncates, 0, FLAG},
        {"rope.unrotated_pairs", (double)rope->unrotated_pairs, 0},
        {PARTIAL, (double)rope->width / (double)head_dim, 1, REAL},
    };
    settings_add_under(sink, prefix, all, COUNT_OF(all));
}
