/* A model's description as flat settings. */
#include "config/settings.h"

#include "config/encoders.h"
#include "config/task_config.h"

#include <math.h>
#include <stdio.h>

/* One of a model's settings. It is left out where it has its usual value, as in the records from
 * before it existed. */
typedef struct {
    const char *key;
    double value, usual;
    enum { INTEGER, REAL, FLAG, WORD } type;
    bool shapes; /* the tensors */
    const char *word;
} setting;

#define ALWAYS NAN
enum { MODEL_SETTINGS = 34 };

static void list_model(setting *out, const model_spec *s)
{
    const attention_spec *a = &s->attention;
    const scoring rule = s->moe.experts ? s->moe.router.scoring : (scoring){false, true, 1, 1, 1};
    const setting all[] = {
        {"model.vocab_size", (double)s->vocab, ALWAYS, INTEGER, true},
        {"model.hidden_size", (double)s->width, ALWAYS, INTEGER, true},
        {"model.num_hidden_layers", (double)s->layers, ALWAYS, INTEGER, true},
        {"model.num_attention_heads", (double)a->heads, ALWAYS, INTEGER, true},
        {"model.num_key_value_heads", (double)a->kv_heads, ALWAYS, INTEGER, true},
        {"model.head_dim", (double)a->head_dim, ALWAYS, INTEGER, true},
        {"model.num_local_experts", (double)s->moe.experts, ALWAYS, INTEGER, true},
        {"model.intermediate_size",
         (double)(s->dense_mlp.expert.hidden ? s->dense_mlp.expert.hidden : s->moe.expert.hidden),
         ALWAYS, INTEGER, true},
        {"model.moe_intermediate_size",
         s->dense_mlp.expert.hidden ? (double)s->moe.expert.hidden : 0, 0, INTEGER, true},
        {"model.shared_expert_intermediate_size", (double)s->shared_expert.expert.hidden, 0,
         INTEGER, true},
        {"model.tie_word_embeddings", s->tied, ALWAYS, FLAG, true},
        {"model.qkv_bias", s->attention.qkv_bias, 0, FLAG, true},
        {"model.mlp_bias", s->dense_mlp.expert.bias, 0, FLAG, true},
        {"model.use_qk_norm", s->attention.qk_norm != QK_NORM_NONE, 0, FLAG, true},
        {"model.sliding_window", (double)a->window, ALWAYS},
        {"model.num_experts_per_tok", (double)s->moe.router.top_k, ALWAYS},
        {"model.pad_token_id", (double)s->pad_id, ALWAYS},
        {"model.rms_norm_eps", s->norm_eps, ALWAYS, REAL},
        {"model.initializer_range", s->init_stddev, ALWAYS, REAL},
        {"model.rope_theta", s->attention.rope.theta, ALWAYS, REAL},
        {"model.rope.factor", s->attention.rope.factor, 0, REAL},
        {"model.rope.low_freq_factor", s->attention.rope.low_freq_factor, 0, REAL},
        {"model.rope.high_freq_factor", s->attention.rope.high_freq_factor, 0, REAL},
        {"model.rope.original_max_position_embeddings", (double)s->attention.rope.original_length,
         0},
        {"model.partial_rotary_factor", (double)s->attention.rope.width / (double)a->head_dim, 1,
         REAL},
        {"model.attention_multiplier", a->scale, 1 / sqrtf((float)a->head_dim), REAL},
        {"model.attention_dropout", a->dropout, 0, REAL},
        {"model.embedding_multiplier", s->embedding_scale, 1, REAL},
        {"model.residual_multiplier", s->branch_scale, 1, REAL},
        {"model.logits_scaling", 1 / s->logit_scale, 1, REAL},
        {"model.norm_topk_prob", rule.normalise, 1, FLAG},
        {"model.routed_scaling_factor", rule.scale, 1, REAL},
        {"model.n_group", (double)rule.groups, 1},
        {"model.topk_group", (double)rule.top_groups, 1},
    };
    _Static_assert(COUNT_OF(all) == MODEL_SETTINGS, "the count is that of the list");
    memcpy(out, all, sizeof all);
}

enum { ENCODER_SETTINGS = 29 };

/* The rate as it was typed, which gives the same float again. */
static double typed(float rate)
{
    const double rounded = rint(rate * 1e6) / 1e6;
    return (float)rounded == rate ? rounded : rate;
}

static void list_encoder(setting *out, const encoder_spec *e)
{
    static const char *const places[] = {"before", "after_sum", "after_branch"};
    static const char *const kinds[] = {"none", "sine", "learnable", "vocab"};
    const block_spec *l = &e->block;
    const attention_spec *a = &l->mixer.attention;
    const experts_spec ffn = encoder_experts(l);
    const setting all[] = {
        {"num_layers", (double)e->layers, ALWAYS, INTEGER, true},
        {"dim_model", (double)l->width, ALWAYS, INTEGER, true},
        {"reversible", l->reversible, ALWAYS, FLAG},
        {"norm_place", 0, ALWAYS, .type = WORD, .word = places[l->norm_place]},
        {"final_norm", l->final_norm, ALWAYS, FLAG, true},
        {"skip_scale", l->residual_scale, ALWAYS, REAL},
        {"start_gain", e->block.init.deepnorm_gain, ALWAYS, REAL},
        {"num_heads", (double)a->heads, ALWAYS},
        {"causal", !a->bidirectional, ALWAYS, FLAG},
        {"window", (double)a->window, ALWAYS},
        {"rotary", a->rope.width > 0, ALWAYS, FLAG},
        {"attention_bias", a->qkv_bias, ALWAYS, FLAG, true},
        {"attention_dropout", typed(a->dropout), ALWAYS, REAL},
        {"residual_dropout", typed(l->mixer_dropout), ALWAYS, REAL},
        {"activation", 0, ALWAYS, .type = WORD, .word = activation_names[ffn.activation]},
        {"hidden", (double)ffn.hidden, ALWAYS, INTEGER, true},
        {"feedforward_bias", ffn.bias, ALWAYS, FLAG, true},
        {"feedforward_dropout", typed(l->ffn_dropout), ALWAYS, REAL},
        {"number_of_experts", (double)l->ffn.moe.experts, ALWAYS, INTEGER, true},
        {"top_k", (double)l->ffn.moe.router.top_k, ALWAYS},
        {"positions", 0, ALWAYS, WORD, true, kinds[e->positions.kind]},
        {"seq_len", (double)e->positions.length, ALWAYS, INTEGER, true},
        {"add_class_token", e->positions.class_token, ALWAYS, FLAG, true},
        {"vocab_size", (double)e->positions.vocab, ALWAYS, INTEGER, true},
        {"position_dropout", typed(e->positions.dropout), ALWAYS, REAL},
        {"in_channels", (double)e->patches.channels, ALWAYS, INTEGER, true},
        {"kernel_size", (double)e->patches.kernel, ALWAYS, INTEGER, true},
        {"stride", (double)e->patches.stride, ALWAYS},
        {"padding", (double)e->patches.padding, ALWAYS},
    };
    _Static_assert(COUNT_OF(all) == ENCODER_SETTINGS, "the count is that of the list");
    memcpy(out, all, sizeof all);
}

static void put_settings(json_object *out, const setting *all, size_t count)
{
    for (const setting *s = all; s < all + count; s++) {
        if (s->value == s->usual) continue;
        json_object_object_add(out, s->key,
                               s->type == WORD   ? json_object_new_string(s->word)
                               : s->type == REAL ? json_object_new_double(s->value)
                               : s->type == FLAG ? json_object_new_boolean(s->value != 0)
                                                 : json_object_new_int64((int64_t)s->value));
    }
}

json_object *encoder_to_json(const encoder_spec *e)
{
    setting all[ENCODER_SETTINGS];
    list_encoder(all, e);
    json_object *out = json_object_new_object();
    put_settings(out, all, ENCODER_SETTINGS);
    return out;
}

#define DENSE_LAYERS "model.mlp_only_layers"

static void put_layers(json_object *out, const char *key, const model_spec *s, int flag)
{
    json_object *layers = json_object_new_array();
    for (int64_t layer = 0; layer < s->layers; layer++) {
        if (s->layer_flags[layer] & flag)
            json_object_array_add(layers, json_object_new_int64(layer));
    }
    if (json_item_count(layers)) json_object_object_add(out, key, json_object_get(layers));
    json_object_put(layers);
}

#define STACK "model.stack."
#define CLASSES "model.num_labels"

void add_classifier_settings(json_object *out, const model_spec *s)
{
    const image_form *form = &s->image;
    json_object_object_add(out, "model.model_type", json_object_new_string(s->family->model_type));
    json_object_object_add(out, CLASSES, json_object_new_int64(s->vocab));
    json_object_object_add(
        out, "model.image_size",
        JSON_ARRAY(json_object_new_int64(form->height), json_object_new_int64(form->width)));
    json_object_object_add(out, "model.image_mean", json_float_array(form->mean, form->channels));
    json_object_object_add(out, "model.image_std",
                           json_float_array(form->deviation, form->channels));
    for (int i = 0; i < s->encoders.count; i++) {
        json_object *settings = encoder_to_json(&s->encoders.at[i]), *value;
        const char *key;
        JSON_FOREACH (settings, key, value) {
            char name[64];
            snprintf(name, sizeof name, STACK "%d.%s", i, key);
            json_object_object_add(out, name, json_object_get(value));
        }
        json_object_put(settings);
    }
}

void add_language_model_settings(json_object *out, const model_spec *s)
{
    setting all[MODEL_SETTINGS];
    list_model(all, s);
    json_object_object_add(out, "model.model_type", json_object_new_string(s->family->model_type));
    put_settings(out, all, MODEL_SETTINGS);
    if (s->moe.experts) put_layers(out, DENSE_LAYERS, s, LAYER_DENSE);
    if (s->attention.window) put_layers(out, "model.full_attention_layers", s, LAYER_NO_WINDOW);
}

void model_settings(json_object *out, const model_spec *spec)
{
    task_config_of(spec->family->task)->add_settings(out, spec);
}

static bool shapes_by(const setting *all, size_t count, const char *key)
{
    for (const setting *s = all; s < all + count; s++) {
        if (strcmp(key, s->key) == 0) return s->shapes;
    }
    return false;
}

bool setting_shapes_tensors(const char *key)
{
    setting of_encoder[ENCODER_SETTINGS], of_model[MODEL_SETTINGS];
    list_encoder(of_encoder, &(encoder_spec){0});
    list_model(of_model, &(model_spec){0});
    if (strncmp(key, STACK, strlen(STACK)) == 0)
        return shapes_by(of_encoder, ENCODER_SETTINGS, strrchr(key, '.') + 1);
    return shapes_by(of_model, MODEL_SETTINGS, key) || strcmp(key, "model.model_type") == 0 ||
           strcmp(key, DENSE_LAYERS) == 0 || strcmp(key, CLASSES) == 0;
}
