/* Builds the encoder specs from the config of xFormers' model factory. A key whose value is null
 * counts as missing. */
#include "config/encoders.h"

#include "base/file.h"
#include "base/pinned_math.h"
#include "config/keys.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

#define NAMES(...) ((const char *const[]){__VA_ARGS__, NULL})
#define STACK_KEYS                                                                                 \
    NAMES("block_type", "dim_model", "num_layers", "reversible", "layer_norm_style",               \
          "residual_norm_style", "normalization", "use_triton", "multi_head_config",               \
          "feedforward_config", "position_encoding_config", "patch_embedding_config",              \
          "simplicial_embeddings")

/* A nested mapping, which the key_reader reads as a config of its own. The struct points into
 * itself, so it must not be copied. */
typedef struct {
    model_config config;
    const model_config *outer;
    char location[PATH_MAX + 128];
} section;

/* Makes the reader read `values` until the matching pop_section. */
static void push_values(key_reader *r, section *s, json_object *values, const char *name)
{
    s->outer = r->config;
    snprintf(s->location, sizeof s->location, "%s%s%s", r->config->source, name, *name ? "." : "");
    s->config = (model_config){values, .source = s->location};
    r->config = &s->config;
}

static void push_section(key_reader *r, section *s, const char *key)
{
    REQUIRE(r, json_object_is_type(key_given(r, key), json_type_object), key, "; use a mapping");
    push_values(r, s, key_given(r, key), key);
}

static void pop_section(key_reader *r, const section *s)
{
    r->config = s->outer;
}

static bool is_set(const key_reader *r, const char *key)
{
    return key_given(r, key) != NULL;
}

static void append_choices(const char *const *choices, moiety_error *err)
{
    for (size_t i = 0; choices[i]; i++)
        error_append(err, "%s%s", i == 0 ? "" : choices[i + 1] ? ", " : " or ", choices[i]);
}

static void reject_other_keys(key_reader *r, const char *const *known)
{
    const char *key;
    const json_object *unused;
    JSON_FOREACH (r->config->values, key, unused) {
        if (r->status) break;
        nearest_word nearest = {.typed = key};
        for (size_t i = 0; known[i]; i++) nearest_offer(&nearest, known[i]);
        if (nearest.best && strcmp(nearest.best, key) == 0) continue;
        r->status =
            REFUSE(r->err, "%s%.200s is not a key of this section; ", r->config->source, key);
        if (nearest.best) error_append(r->err, "did you mean %s? If not, ", nearest.best);
        error_append(r->err, "remove it, or use ");
        append_choices(known, r->err);
    }
}

/* Returns the index of the key's value in `choices`. A missing key gives `fallback`, or is an error
 * if `fallback` is negative. */
static int key_choice_or(key_reader *r, const char *key, const char *const *choices, int fallback)
{
    if (!is_set(r, key) && fallback >= 0) return fallback;
    for (int i = 0; choices[i]; i++) {
        if (string_equals(key_given(r, key), choices[i])) return i;
    }
    if (!key_start_error(r, key)) return 0;
    error_append(r->err, is_set(r, key) ? ", which this version does not support; use " : "; use ");
    append_choices(choices, r->err);
    return 0;
}

static void require_width(key_reader *r, const char *key, int64_t width)
{
    REQUIRE(r, !is_set(r, key) || json_as_int(key_given(r, key)) == width, key,
            ", but the stack's dim_model is %lld; use that, or leave it out", (long long)width);
}

static void read_attention(key_reader *r, attention_spec *a)
{
    section s;
    push_section(r, &s, "attention");
    const bool local = key_choice_or(r, "name", NAMES("scaled_dot_product", "local"), -1) == 1;
    /* num_rules belongs to another kind of attention, but xFormers' own example sets it for these
     * kinds too. */
#define COMMON_ATTENTION_KEYS                                                                      \
    "name", "dropout", "causal", "seq_len", "dim_model", "num_heads", "num_rules"
    reject_other_keys(r, local ? NAMES(COMMON_ATTENTION_KEYS, "window_size", "force_sparsity")
                               : NAMES(COMMON_ATTENTION_KEYS, "to_seq_len"));
    require_width(r, "dim_model", a->heads * a->head_dim);
    key_integer_or(r, "num_heads", a->heads, a->heads, 0);
    a->dropout = key_dropout_rate(r, "dropout");
    a->bidirectional = !key_flag_or(r, "causal", false);
    key_integer_or(r, "seq_len", 1, INT32_MAX, 0);
    key_integer_or(r, "to_seq_len", 1, INT32_MAX, 0);
    key_flag_or(r, "force_sparsity", false);
    if (local) {
        const int64_t size = key_integer_or(r, "window_size", 1, MAX_SIZE, 5);
        REQUIRE(
            r, !a->bidirectional || size % 2, "window_size",
            "; unless it is causal, use an odd size, so that the window is centered on a token");
        a->window = 1 + (a->bidirectional ? size / 2 : size);
    }
    pop_section(r, &s);
}

static void read_heads(key_reader *r, block_spec *block)
{
    section s;
    push_section(r, &s, "multi_head_config");
    reject_other_keys(r, NAMES("num_heads", "attention", "residual_dropout", "bias",
                               "use_rotary_embeddings", "use_separate_proj_weight", "dim_model",
                               "dim_key", "dim_value"));
    require_width(r, "dim_model", block->width);
    require_width(r, "dim_key", block->width);
    require_width(r, "dim_value", block->width);
    const int64_t heads = key_integer(r, "num_heads", 1, block->width),
                  head_dim = block->width / heads;
    REQUIRE(r, head_dim * heads == block->width && head_dim <= MAX_HEAD_DIM, "num_heads",
            "; use one that divides dim_model, %lld, into heads of at most %d",
            (long long)block->width, MAX_HEAD_DIM);
    attention_spec *a = &block->mixer.attention;
    a->heads = a->kv_heads = heads;
    a->head_dim = head_dim;
    a->scale = 1 / sqrtf((float)head_dim);
    if (key_flag_or(r, "use_rotary_embeddings", false)) a->rope = default_rope(head_dim);
    REQUIRE(r, a->rope.width % 2 == 0, "use_rotary_embeddings",
            ", but a head has %lld dimensions, and RoPE rotates them in pairs; change num_heads",
            (long long)head_dim);
    a->qkv_bias = a->out_bias = key_flag_or(r, "bias", true);
    block->mixer_dropout = key_dropout_rate(r, "residual_dropout");
    key_flag_or(r, "use_separate_proj_weight", false);
    read_attention(r, a);
    pop_section(r, &s);
}

/* With top-1 routing, the routing weight is not normalized: it would always be 1, and the router
 * would get no gradient. */
static void read_experts(key_reader *r, moe_spec *moe)
{
    moe->experts = key_bounded_size(r, "number_of_experts", 1, MAX_EXPERTS);
    key_integer_or(r, "number_of_local_experts", 1, moe->experts, 0);
    moe->router.top_k =
        1 + key_choice_or(
                r, "gate",
                NAMES("top_1", "top_2", "top_3", "top_4", "top_5", "top_6", "top_7", "top_8"), 1);
    REQUIRE(r, moe->router.top_k <= moe->experts, "number_of_experts",
            ", fewer than the %lld that the gate chooses; raise it, or use the gate top_1",
            (long long)moe->router.top_k);
    moe->router.scoring = (scoring){false, moe->router.top_k > 1, 1, 1, 1};
}

static void read_feed_forward(key_reader *r, block_spec *block)
{
    section s;
    push_section(r, &s, "feedforward_config");
    const bool routed =
        key_choice_or(r, "name", NAMES("MLP", "FusedMLP", "MixtureOfExperts"), -1) == 2;
#define COMMON_FEEDFORWARD_KEYS                                                                    \
    "name", "activation", "hidden_layer_multiplier", "dropout", "bias", "dim_model"
    reject_other_keys(r, routed ? NAMES(COMMON_FEEDFORWARD_KEYS, "number_of_experts", "gate",
                                        "number_of_local_experts")
                                : NAMES(COMMON_FEEDFORWARD_KEYS));
    require_width(r, "dim_model", block->width);
    const char *ungated[ACTIVATION_COUNT] = {0};
    memcpy(ungated, activation_names + 1, sizeof ungated - sizeof *ungated);
    experts_spec expert = {.activation =
                               (activation)(1 + key_choice_or(r, "activation", ungated, -1))};
    expert.dropout = block->ffn_dropout = key_dropout_rate(r, "dropout");
    expert.bias = key_flag_or(r, "bias", true);
    const int64_t max = max_i64(MAX_SIZE / block->width, 1);
    expert.hidden = block->width * key_integer_or(r, "hidden_layer_multiplier", 1, max, 4);
    *(routed ? &block->ffn.moe.expert : &block->ffn.mlp.expert) = expert;
    if (routed) read_experts(r, &block->ffn.moe);
    pop_section(r, &s);
}

static void read_positions(key_reader *r, int64_t width, position_spec *p)
{
    section s;
    push_section(r, &s, "position_encoding_config");
    p->kind =
        (position_kind)(1 + key_choice_or(r, "name", NAMES("sine", "learnable", "vocab"), -1));
    reject_other_keys(r, p->kind == POSITIONS_SINE ? NAMES("name", "dim_model", "seq_len")
                         : p->kind == POSITIONS_LEARNED
                             ? NAMES("name", "dim_model", "seq_len", "add_class_token")
                             : NAMES("name", "dim_model", "seq_len", "vocab_size", "dropout"));
    require_width(r, "dim_model", width);
    if (p->kind == POSITIONS_SINE)
        key_integer_or(r, "seq_len", 1, INT32_MAX, 0);
    else
        p->length = key_integer(r, "seq_len", 1, MAX_SIZE);
    if (p->kind == POSITIONS_VOCAB) p->vocab = key_integer(r, "vocab_size", 1, MAX_SIZE);
    p->class_token = key_flag_or(r, "add_class_token", false);
    p->dropout = key_dropout_rate(r, "dropout");
    pop_section(r, &s);
}

static void read_patches(key_reader *r, int64_t width, patch_spec *p)
{
    section s;
    push_section(r, &s, "patch_embedding_config");
    reject_other_keys(
        r, NAMES("in_channels", "out_channels", "kernel_size", "stride", "padding", "pool_type"));
    require_width(r, "out_channels", width);
    key_choice_or(r, "pool_type", NAMES("CONV_2D"), 0);
    p->channels = key_integer(r, "in_channels", 1, MAX_SIZE);
    p->kernel = key_integer(r, "kernel_size", 1, MAX_PATCH_SIDE);
    p->stride = key_integer(r, "stride", 1, MAX_PATCH_SIDE);
    p->padding = key_integer_or(r, "padding", 0, MAX_PATCH_SIDE, 0);
    pop_section(r, &s);
}

static void read_norm_style(key_reader *r, encoder_spec *e)
{
    enum { POST, PRE, DEEPNORM };
    const char *const *styles = NAMES("post", "pre", "deepnorm");
    const int legacy_style = key_choice_or(r, "layer_norm_style", styles, POST);
    const int style = key_choice_or(r, "residual_norm_style", styles, legacy_style);
    REQUIRE(r, style == legacy_style || !is_set(r, "layer_norm_style"), "residual_norm_style",
            ", but its older name, layer_norm_style, is %s; keep one", styles[legacy_style]);
    key_choice_or(r, "normalization", NAMES("layernorm"), 0);
    block_spec *block = &e->block;
    block->reversible = key_flag_or(r, "reversible", false);
    REQUIRE(r, !block->reversible || style != DEEPNORM, "reversible",
            ", which cannot be combined with deepnorm; use the style pre or post");
    block->norm_place = style == PRE        ? NORM_BEFORE
                        : block->reversible ? NORM_AFTER_BRANCH
                                            : NORM_AFTER_SUM;
    /* xFormers intended every pre-norm stack to end with a norm, but added it only to stacks of one
     * layer. This reproduces that behavior. */
    block->final_norm = style == PRE && e->layers == 1 && !block->reversible;
    if (style != DEEPNORM) return;
    block->residual_scale = (float)pinned_pow(2 * (double)e->layers, 0.25);
    e->block.init.deepnorm_gain = pinned_pow(8 * (double)e->layers, -0.25);
}

static void read_encoder(key_reader *r, encoder_spec *e)
{
    key_choice_or(r, "block_type", NAMES("encoder"), 0);
    reject_other_keys(r, STACK_KEYS);
    REQUIRE(r, !is_set(r, "simplicial_embeddings"), "simplicial_embeddings",
            ", which this version does not support; remove it");
    key_flag_or(r, "use_triton", true);
    const int64_t width = key_bounded_size(r, "dim_model", 1, MAX_SIZE / 4);
    const int64_t layers =
        is_set(r, "num_layers") ? key_bounded_size(r, "num_layers", 1, MAX_LAYERS) : 1;
    *e = (encoder_spec){layers, encoder_block(width)};
    read_norm_style(r, e);
    read_heads(r, &e->block);
    read_feed_forward(r, &e->block);
    if (is_set(r, "position_encoding_config")) read_positions(r, width, &e->positions);
    if (is_set(r, "patch_embedding_config")) read_patches(r, width, &e->patches);
    REQUIRE(r, !e->patches.kernel || e->positions.kind != POSITIONS_VOCAB,
            "position_encoding_config", ", but patches are not token ids; use learnable or sine");
}

static void check_against_previous(key_reader *r, const encoder_spec *e)
{
    const encoder_spec *previous = e - 1;
    const char *style =
        is_set(r, "residual_norm_style") ? "residual_norm_style" : "layer_norm_style";
    REQUIRE(r, e->block.reversible == previous->block.reversible, "reversible",
            ", unlike in the previous stack; make all stacks reversible, or none");
    REQUIRE(r, (e->block.init.deepnorm_gain == 0) == (previous->block.init.deepnorm_gain == 0),
            style, ", unlike in the previous stack; use deepnorm in all stacks, or in none");
    const char *const *embedding_keys = NAMES("patch_embedding_config", "position_encoding_config");
    for (size_t i = 0; embedding_keys[i]; i++)
        REQUIRE(r, !e->block.reversible || !is_set(r, embedding_keys[i]), embedding_keys[i],
                ", but reversible stacks share their two residual streams; set it only in the "
                "first stack");
    REQUIRE(r, e->positions.kind != POSITIONS_VOCAB, "position_encoding_config",
            ", but only the first stack gets token ids; use learnable or sine");
    REQUIRE(
        r, e->patches.kernel || e->block.width == previous->block.width, "dim_model",
        ", but the previous stack's dim_model is %lld; use that, or add a patch_embedding_config",
        (long long)previous->block.width);
    REQUIRE(r, !e->patches.kernel || e->patches.channels == previous->block.width,
            "patch_embedding_config",
            "; set its in_channels to the previous stack's dim_model, %lld",
            (long long)previous->block.width);
}

/* Reads the keys next to `stack_configs`. tie_embedding_weights has no effect, because only a
 * decoder could share the embedding. */
static void read_outer_keys(key_reader *r)
{
    reject_other_keys(r,
                      NAMES("stack_configs", "tie_embedding_weights", "weight_init", "_target_"));
    key_flag_or(r, "tie_embedding_weights", false);
    key_choice_or(r, "weight_init", NAMES("vit", "timm", "moco", "small"), 0);
    if (!r->status && r->notes && is_set(r, "weight_init"))
        r->status = text_list_add(r->notes, r->err,
                                  "%sweight_init has no effect: new weights are initialized as "
                                  "in the xFormers releases before that key",
                                  r->config->source);
}

static void read_list(key_reader *r, encoder_list *out, const json_object *list)
{
    const size_t count = json_item_count(list);
    int64_t layers = 0;
    for (out->count = 0; !r->status && (size_t)out->count < count; out->count++) {
        encoder_spec *e = &out->at[out->count];
        char number[16] = "";
        if (count > 1) snprintf(number, sizeof number, "%d", out->count);
        section s;
        push_values(r, &s, json_item(list, (size_t)out->count), number);
        read_encoder(r, e);
        if (out->count) check_against_previous(r, e);
        layers += e->layers;
        REQUIRE(r, layers <= MAX_LAYERS, "num_layers", "; use at most %d layers in total",
                MAX_LAYERS);
        pop_section(r, &s);
    }
}

moiety_status encoders_describe(encoder_list *out, const json_object *stacks, const char *location,
                                text_list *notes, moiety_error *err)
{
    json_object *list = encoders_to_list(stacks);
    key_reader r = {&(model_config){.source = (char *)location}, .notes = notes, .err = err};
    bool valid = json_item_count(list) > 0 && json_item_count(list) <= MAX_ENCODERS;
    for (size_t i = 0; i < json_item_count(list); i++)
        valid &= json_object_is_type(json_item(list, i), json_type_object);
    if (!valid)
        r.status = REFUSE(err,
                          "%sstack is %s; give an encoder's keys, such as dim_model, or a list of "
                          "1 to %d encoders",
                          location, json_quote(stacks).text, MAX_ENCODERS);
    section s;
    push_values(&r, &s, (json_object *)encoders_unwrap_hydra(stacks), "stack");
    if (key_is_given(&r, "stack_configs")) read_outer_keys(&r);
    read_list(&r, out, list);
    json_object_put(list);
    return r.status;
}
