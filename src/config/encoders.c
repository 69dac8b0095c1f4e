/* From the keys of xFormers' factory to the description of its encoders. A key that is null counts
 * as left out. */
#include "config/encoders.h"

#include "base/file.h"
#include "base/pinned_math.h"
#include "config/keys.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

#define WORDS(...) ((const char *const[]){__VA_ARGS__, NULL})
#define KEYS_OF_A_STACK                                                                            \
    WORDS("block_type", "dim_model", "num_layers", "reversible", "layer_norm_style",               \
          "residual_norm_style", "normalization", "use_triton", "multi_head_config",               \
          "feedforward_config", "position_encoding_config", "patch_embedding_config",              \
          "simplicial_embeddings")

/* One mapping, read as a config of its own. Holds pointers to itself. */
typedef struct {
    model_config config;
    const model_config *outer;
    char place[PATH_MAX + 128];
} section;

/* The reader reads `values` until it leaves them. */
static void enter_values(key_reader *r, section *s, json_object *values, const char *name)
{
    s->outer = r->config;
    snprintf(s->place, sizeof s->place, "%s%s%s", r->config->source, name, *name ? "." : "");
    s->config = (model_config){values, .source = s->place};
    r->config = &s->config;
}

static void enter(key_reader *r, section *s, const char *key)
{
    REQUIRE(r, json_object_is_type(key_given(r, key), json_type_object), key,
            "; give it keys, as a mapping");
    enter_values(r, s, key_given(r, key), key);
}

static void leave(key_reader *r, const section *s)
{
    r->config = s->outer;
}

static bool has(const key_reader *r, const char *key)
{
    return key_given(r, key) != NULL;
}

static void append_words(const char *const *words, moiety_error *err)
{
    for (size_t i = 0; words[i]; i++)
        error_append(err, "%s%s", i == 0 ? "" : words[i + 1] ? ", " : " or ", words[i]);
}

static void allow_only(key_reader *r, const char *const *known)
{
    const char *key;
    const json_object *unused;
    JSON_FOREACH (r->config->values, key, unused) {
        if (r->status) break;
        nearest_word nearest = {.typed = key};
        for (size_t i = 0; known[i]; i++) nearest_offer(&nearest, known[i]);
        if (nearest.best && strcmp(nearest.best, key) == 0) continue;
        r->status = REFUSE(r->err, "%s%.200s is not a key there; ", r->config->source, key);
        if (nearest.best) error_append(r->err, "did you mean %s? If not, ", nearest.best);
        error_append(r->err, "remove it, or use ");
        append_words(known, r->err);
    }
}

/* The index of a key's word. With a negative `otherwise` it must be given. */
static int word_or(key_reader *r, const char *key, const char *const *words, int otherwise)
{
    if (!has(r, key) && otherwise >= 0) return otherwise;
    for (int i = 0; words[i]; i++) {
        if (is_text(key_given(r, key), words[i])) return i;
    }
    if (!key_complain(r, key)) return 0;
    error_append(r->err, has(r, key) ? ", which this version does not compute; use " : "; use ");
    append_words(words, r->err);
    return 0;
}

static void require_width(key_reader *r, const char *key, int64_t width)
{
    REQUIRE(r, !has(r, key) || json_as_int(key_given(r, key)) == width, key,
            ", but the stack's dim_model is %lld; use that, or leave it out", (long long)width);
}

static void read_attention(key_reader *r, attention_spec *a)
{
    section s;
    enter(r, &s, "attention");
    const bool local = word_or(r, "name", WORDS("scaled_dot_product", "local"), -1) == 1;
    /* num_rules is of another attention, but xFormers' own example has it beside these. */
#define OF_BOTH "name", "dropout", "causal", "seq_len", "dim_model", "num_heads", "num_rules"
    allow_only(r, local ? WORDS(OF_BOTH, "window_size", "force_sparsity")
                        : WORDS(OF_BOTH, "to_seq_len"));
    require_width(r, "dim_model", a->heads * a->head_dim);
    key_integer_or(r, "num_heads", a->heads, a->heads, 0);
    a->dropout = key_rate(r, "dropout");
    a->bidirectional = !key_flag_or(r, "causal", false);
    key_integer_or(r, "seq_len", 1, INT32_MAX, 0);
    key_integer_or(r, "to_seq_len", 1, INT32_MAX, 0);
    key_flag_or(r, "force_sparsity", false);
    if (local) {
        const int64_t size = key_integer_or(r, "window_size", 1, MAX_SIZE, 5);
        REQUIRE(r, !a->bidirectional || size % 2, "window_size",
                "; unless it is causal, use an odd one: a token, and as many on either side");
        a->window = 1 + (a->bidirectional ? size / 2 : size);
    }
    leave(r, &s);
}

static void read_heads(key_reader *r, block_spec *l)
{
    section s;
    enter(r, &s, "multi_head_config");
    allow_only(r,
               WORDS("num_heads", "attention", "residual_dropout", "bias", "use_rotary_embeddings",
                     "use_separate_proj_weight", "dim_model", "dim_key", "dim_value"));
    require_width(r, "dim_model", l->width);
    require_width(r, "dim_key", l->width);
    require_width(r, "dim_value", l->width);
    const int64_t heads = key_integer(r, "num_heads", 1, l->width), each = l->width / heads;
    REQUIRE(r, each * heads == l->width && each <= MAX_HEAD_DIM, "num_heads",
            "; use one that divides dim_model, %lld, into heads of at most %d", (long long)l->width,
            MAX_HEAD_DIM);
    attention_spec *a = &l->mixer.attention;
    a->heads = a->kv_heads = heads;
    a->head_dim = each;
    a->scale = 1 / sqrtf((float)each);
    if (key_flag_or(r, "use_rotary_embeddings", false)) a->rope = default_rope(each);
    REQUIRE(r, a->rope.width % 2 == 0, "use_rotary_embeddings",
            ", but a head has %lld elements, and they turn in pairs; change num_heads",
            (long long)each);
    a->qkv_bias = a->out_bias = key_flag_or(r, "bias", true);
    l->mixer_dropout = key_rate(r, "residual_dropout");
    key_flag_or(r, "use_separate_proj_weight", false);
    read_attention(r, a);
    leave(r, &s);
}

/* A single choice keeps its probability as its weight, or the router would learn nothing. */
static void read_experts(key_reader *r, moe_spec *moe)
{
    moe->experts = key_limited(r, "number_of_experts", 1, MAX_EXPERTS);
    key_integer_or(r, "number_of_local_experts", 1, moe->experts, 0);
    moe->router.top_k =
        1 + word_or(r, "gate",
                    WORDS("top_1", "top_2", "top_3", "top_4", "top_5", "top_6", "top_7", "top_8"),
                    1);
    REQUIRE(r, moe->router.top_k <= moe->experts, "number_of_experts",
            ", fewer than the %lld that the gate chooses; raise it, or use the gate top_1",
            (long long)moe->router.top_k);
    moe->router.scoring = (scoring){false, moe->router.top_k > 1, 1, 1, 1};
}

static void read_feed_forward(key_reader *r, block_spec *l)
{
    section s;
    enter(r, &s, "feedforward_config");
    const bool routed = word_or(r, "name", WORDS("MLP", "FusedMLP", "MixtureOfExperts"), -1) == 2;
#define OF_ANY "name", "activation", "hidden_layer_multiplier", "dropout", "bias", "dim_model"
    allow_only(r, routed ? WORDS(OF_ANY, "number_of_experts", "gate", "number_of_local_experts")
                         : WORDS(OF_ANY));
    require_width(r, "dim_model", l->width);
    const char *ungated[ACTIVATION_COUNT] = {0};
    memcpy(ungated, activation_names + 1, sizeof ungated - sizeof *ungated);
    experts_spec expert = {.activation = (activation)(1 + word_or(r, "activation", ungated, -1))};
    expert.dropout = l->ffn_dropout = key_rate(r, "dropout");
    expert.bias = key_flag_or(r, "bias", true);
    const int64_t most = max_i64(MAX_SIZE / l->width, 1);
    expert.hidden = l->width * key_integer_or(r, "hidden_layer_multiplier", 1, most, 4);
    *(routed ? &l->ffn.moe.expert : &l->ffn.mlp.expert) = expert;
    if (routed) read_experts(r, &l->ffn.moe);
    leave(r, &s);
}

static void read_positions(key_reader *r, int64_t width, position_spec *p)
{
    section s;
    enter(r, &s, "position_encoding_config");
    p->kind = (position_kind)(1 + word_or(r, "name", WORDS("sine", "learnable", "vocab"), -1));
    allow_only(r, p->kind == POSITIONS_SINE ? WORDS("name", "dim_model", "seq_len")
                  : p->kind == POSITIONS_LEARNED
                      ? WORDS("name", "dim_model", "seq_len", "add_class_token")
                      : WORDS("name", "dim_model", "seq_len", "vocab_size", "dropout"));
    require_width(r, "dim_model", width);
    if (p->kind == POSITIONS_SINE)
        key_integer_or(r, "seq_len", 1, INT32_MAX, 0);
    else
        p->length = key_integer(r, "seq_len", 1, MAX_SIZE);
    if (p->kind == POSITIONS_VOCAB) p->vocab = key_integer(r, "vocab_size", 1, MAX_SIZE);
    p->class_token = key_flag_or(r, "add_class_token", false);
    p->dropout = key_rate(r, "dropout");
    leave(r, &s);
}

static void read_patches(key_reader *r, int64_t width, patch_spec *p)
{
    section s;
    enter(r, &s, "patch_embedding_config");
    allow_only(
        r, WORDS("in_channels", "out_channels", "kernel_size", "stride", "padding", "pool_type"));
    require_width(r, "out_channels", width);
    word_or(r, "pool_type", WORDS("CONV_2D"), 0);
    p->channels = key_integer(r, "in_channels", 1, MAX_SIZE);
    p->kernel = key_integer(r, "kernel_size", 1, MAX_PATCH_SIDE);
    p->stride = key_integer(r, "stride", 1, MAX_PATCH_SIDE);
    p->padding = key_integer_or(r, "padding", 0, MAX_PATCH_SIDE, 0);
    leave(r, &s);
}

static void read_style(key_reader *r, encoder_spec *e)
{
    enum { POST, PRE, DEEPNORM };
    const char *const *styles = WORDS("post", "pre", "deepnorm");
    const int older = word_or(r, "layer_norm_style", styles, POST);
    const int style = word_or(r, "residual_norm_style", styles, older);
    REQUIRE(r, style == older || !has(r, "layer_norm_style"), "residual_norm_style",
            ", but its older name, layer_norm_style, is %s; keep one", styles[older]);
    word_or(r, "normalization", WORDS("layernorm"), 0);
    block_spec *l = &e->block;
    l->reversible = key_flag_or(r, "reversible", false);
    REQUIRE(r, !l->reversible || style != DEEPNORM, "reversible",
            ", which does not go with deepnorm; use the style pre or post");
    l->norm_place = style == PRE ? NORM_BEFORE : l->reversible ? NORM_AFTER_BRANCH : NORM_AFTER_SUM;
    /* The factory meant every such stack to end in a norm, but only those of one layer got it. */
    l->final_norm = style == PRE && e->layers == 1 && !l->reversible;
    if (style != DEEPNORM) return;
    l->residual_scale = (float)pinned_pow(2 * (double)e->layers, 0.25);
    e->block.init.deepnorm_gain = pinned_pow(8 * (double)e->layers, -0.25);
}

static void read_encoder(key_reader *r, encoder_spec *e)
{
    word_or(r, "block_type", WORDS("encoder"), 0);
    allow_only(r, KEYS_OF_A_STACK);
    REQUIRE(r, !has(r, "simplicial_embeddings"), "simplicial_embeddings",
            ", which this version does not compute; remove it");
    key_flag_or(r, "use_triton", true);
    const int64_t width = key_limited(r, "dim_model", 1, MAX_SIZE / 4);
    const int64_t layers = has(r, "num_layers") ? key_limited(r, "num_layers", 1, MAX_LAYERS) : 1;
    *e = (encoder_spec){layers, encoder_block(width)};
    read_style(r, e);
    read_heads(r, &e->block);
    read_feed_forward(r, &e->block);
    if (has(r, "position_encoding_config")) read_positions(r, width, &e->positions);
    if (has(r, "patch_embedding_config")) read_patches(r, width, &e->patches);
    REQUIRE(r, !e->patches.kernel || e->positions.kind != POSITIONS_VOCAB,
            "position_encoding_config", ", but patches are no token ids; use learnable or sine");
}

static void check_against_previous(key_reader *r, const encoder_spec *e)
{
    const encoder_spec *before = e - 1;
    const char *style = has(r, "residual_norm_style") ? "residual_norm_style" : "layer_norm_style";
    REQUIRE(r, e->block.reversible == before->block.reversible, "reversible",
            ", unlike that of the stack before; make all stacks reversible, or none");
    REQUIRE(r, (e->block.init.deepnorm_gain == 0) == (before->block.init.deepnorm_gain == 0), style,
            ", unlike that of the stack before; use deepnorm in all stacks, or in none");
    const char *const *fronts = WORDS("patch_embedding_config", "position_encoding_config");
    for (size_t i = 0; fronts[i]; i++)
        REQUIRE(r, !e->block.reversible || !has(r, fronts[i]), fronts[i],
                ", but reversible stacks share their two streams; give it to the first alone");
    REQUIRE(r, e->positions.kind != POSITIONS_VOCAB, "position_encoding_config",
            ", but only the first stack gets token ids; use learnable or sine");
    REQUIRE(r, e->patches.kernel || e->block.width == before->block.width, "dim_model",
            ", but the stack before gives %lld; use that, or add a patch_embedding_config",
            (long long)before->block.width);
    REQUIRE(r, !e->patches.kernel || e->patches.channels == before->block.width,
            "patch_embedding_config", "; set its in_channels to what the stack before gives, %lld",
            (long long)before->block.width);
}

/* Beside `stack_configs`. Only a decoder could share the embedding. */
static void read_outer_keys(key_reader *r)
{
    allow_only(r, WORDS("stack_configs", "tie_embedding_weights", "weight_init", "_target_"));
    key_flag_or(r, "tie_embedding_weights", false);
    word_or(r, "weight_init", WORDS("vit", "timm", "moco", "small"), 0);
    if (!r->status && r->notes && has(r, "weight_init"))
        r->status = text_list_add(r->notes, r->err,
                                  "%sweight_init has no effect: new weights are drawn as xFormers "
                                  "drew them before it had that key",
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
        enter_values(r, &s, json_item(list, (size_t)out->count), number);
        read_encoder(r, e);
        if (out->count) check_against_previous(r, e);
        layers += e->layers;
        REQUIRE(r, layers <= MAX_LAYERS, "num_layers", "; use at most %d in all", MAX_LAYERS);
        leave(r, &s);
    }
}

moiety_status encoders_describe(encoder_list *out, const json_object *stacks, const char *place,
                                text_list *notes, moiety_error *err)
{
    json_object *list = encoders_listed(stacks);
    key_reader r = {&(model_config){.source = (char *)place}, .notes = notes, .err = err};
    bool sound = json_item_count(list) > 0 && json_item_count(list) <= MAX_ENCODERS;
    for (size_t i = 0; i < json_item_count(list); i++)
        sound &= json_object_is_type(json_item(list, i), json_type_object);
    if (!sound)
        r.status = REFUSE(err,
                          "%sstack is %s; give an encoder's keys, such as dim_model, or a list of "
                          "1 to %d encoders",
                          place, json_quote(stacks).text, MAX_ENCODERS);
    section s;
    enter_values(&r, &s, (json_object *)encoders_unwrapped(stacks), "stack");
    if (key_is_given(&r, "stack_configs")) read_outer_keys(&r);
    read_list(&r, out, list);
    json_object_put(list);
    return r.status;
}
