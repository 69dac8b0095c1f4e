/* Flattens a model_spec into key-value settings. */
#include "config/settings.h"

#include "config/encoders.h"
#include "config/mixer_keys.h"
#include "config/task_config.h"

#include <math.h>
#include <stdio.h>

static void add_sizes_and_feed_forward(settings_sink *sink, const model_spec *s)
{
    const scoring rule = s->moe.experts ? s->moe.router.scoring : (scoring){false, true, 1, 1, 1};
    const setting all[] = {
        {"model.vocab_size", (double)s->vocab, NO_DEFAULT, INTEGER, true},
        {"model.hidden_size", (double)s->width, NO_DEFAULT, INTEGER, true},
        {"model.num_hidden_layers", (double)s->layers, NO_DEFAULT, INTEGER, true},
        {"model.num_local_experts", (double)s->moe.experts, NO_DEFAULT, INTEGER, true},
        {"model.intermediate_size",
         (double)(s->dense_mlp.expert.hidden ? s->dense_mlp.expert.hidden : s->moe.expert.hidden),
         NO_DEFAULT, INTEGER, true},
        {"model.moe_intermediate_size",
         s->dense_mlp.expert.hidden ? (double)s->moe.expert.hidden : 0, 0, INTEGER, true},
        {"model.shared_expert_intermediate_size", (double)s->shared_expert.expert.hidden, 0,
         INTEGER, true},
        {"model.tie_word_embeddings", s->tied, NO_DEFAULT, FLAG, true},
        {"model.mlp_bias", s->dense_mlp.expert.bias || s->shared_expert.expert.bias, 0, FLAG, true},
        {"model.num_experts_per_tok", (double)s->moe.router.top_k, NO_DEFAULT},
        {"model.pad_token_id", (double)s->pad_id, NO_DEFAULT},
        {"model.rms_norm_eps", s->norm_eps, NO_DEFAULT, REAL},
        {"model.initializer_range", s->init_stddev, NO_DEFAULT, REAL},
        {"model.embedding_multiplier", s->embedding_scale, 1, REAL},
        {"model.residual_multiplier", s->branch_scale, 1, REAL},
        {"model.logits_scaling", 1 / s->logit_scale, 1, REAL},
        {"model.final_logit_softcapping", s->logit_cap, 0, REAL},
        {"model.swiglu_alpha", s->moe.expert.alpha, 0, REAL},
        {"model.swiglu_limit", s->moe.expert.limit, 0, REAL},
        {"model.norm_topk_prob", rule.normalise, 1, FLAG},
        {"model.routed_scaling_factor", rule.scale, 1, REAL},
        {"model.n_group", (double)rule.groups, 1},
        {"model.topk_group", (double)rule.top_groups, 1},
    };
    settings_add(sink, all, COUNT_OF(all));
}

/* Returns the rate rounded to six decimals, as the user probably wrote it, if that converts back to
 * the same float. */
static double as_decimal(float rate)
{
    const double rounded = rint(rate * 1e6) / 1e6;
    return (float)rounded == rate ? rounded : rate;
}

static void add_encoder_settings(settings_sink *sink, const encoder_spec *e)
{
    static const char *const norm_places[] = {"before", "after_sum", "after_branch"};
    static const char *const kinds[] = {"none", "sine", "learnable", "vocab"};
    const block_spec *block = &e->block;
    const attention_spec *a = &block->mixer.attention;
    const experts_spec ffn = encoder_experts(block);
    const setting all[] = {
        {"num_layers", (double)e->layers, NO_DEFAULT, INTEGER, true},
        {"dim_model", (double)block->width, NO_DEFAULT, INTEGER, true},
        {"reversible", block->reversible, NO_DEFAULT, FLAG},
        {"norm_place", 0, NO_DEFAULT, .type = STRING, .string = norm_places[block->norm_place]},
        {"final_norm", block->final_norm, NO_DEFAULT, FLAG, true},
        {"skip_scale", block->residual_scale, NO_DEFAULT, REAL},
        {"start_gain", e->block.init.deepnorm_gain, NO_DEFAULT, REAL},
        {"num_heads", (double)a->heads, NO_DEFAULT},
        {"causal", !a->bidirectional, NO_DEFAULT, FLAG},
        {"window", (double)a->window, NO_DEFAULT},
        {"rotary", a->rope.width > 0, NO_DEFAULT, FLAG},
        {"attention_bias", a->qkv_bias, NO_DEFAULT, FLAG, true},
        {"attention_dropout", as_decimal(a->dropout), NO_DEFAULT, REAL},
        {"residual_dropout", as_decimal(block->mixer_dropout), NO_DEFAULT, REAL},
        {"activation", 0, NO_DEFAULT, .type = STRING, .string = activation_names[ffn.activation]},
        {"hidden", (double)ffn.hidden, NO_DEFAULT, INTEGER, true},
        {"feedforward_bias", ffn.bias, NO_DEFAULT, FLAG, true},
        {"feedforward_dropout", as_decimal(block->ffn_dropout), NO_DEFAULT, REAL},
        {"number_of_experts", (double)block->ffn.moe.experts, NO_DEFAULT, INTEGER, true},
        {"top_k", (double)block->ffn.moe.router.top_k, NO_DEFAULT},
        {"positions", 0, NO_DEFAULT, STRING, true, kinds[e->positions.kind]},
        {"seq_len", (double)e->positions.length, NO_DEFAULT, INTEGER, true},
        {"add_class_token", e->positions.class_token, NO_DEFAULT, FLAG, true},
        {"vocab_size", (double)e->positions.vocab, NO_DEFAULT, INTEGER, true},
        {"position_dropout", as_decimal(e->positions.dropout), NO_DEFAULT, REAL},
        {"in_channels", (double)e->patches.channels, NO_DEFAULT, INTEGER, true},
        {"kernel_size", (double)e->patches.kernel, NO_DEFAULT, INTEGER, true},
        {"stride", (double)e->patches.stride, NO_DEFAULT},
        {"padding", (double)e->patches.padding, NO_DEFAULT},
    };
    settings_add(sink, all, COUNT_OF(all));
}

json_object *encoder_to_json(const encoder_spec *e)
{
    settings_sink sink = {.out = json_object_new_object()};
    add_encoder_settings(&sink, e);
    return sink.out;
}

#define DENSE_LAYERS "model.mlp_only_layers"
#define LINEAR_LAYERS "model.linear_attention_layers"

/* Lists the layers whose element of `kinds` is `kind`, if there are any. */
static void add_layers(json_object *out, const char *key, const model_spec *s, const void *kinds,
                       uint8_t kind)
{
    json_object *layers = json_object_new_array();
    for (int64_t layer = 0; layer < s->layers; layer++) {
        if (((const uint8_t *)kinds)[layer] == kind)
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
    settings_sink sink = {.out = out};
    json_object_object_add(out, "model.model_type", json_object_new_string(s->family->model_type));
    add_sizes_and_feed_forward(&sink, s);
    add_mixer_settings(&sink, s);
    if (s->moe.experts) add_layers(out, DENSE_LAYERS, s, s->is_dense, true);
    if (s->mixers[LAYER_SLIDING].attention.window)
        add_layers(out, "model.full_attention_layers", s, s->layer_types, LAYER_FULL);
    add_layers(out, LINEAR_LAYERS, s, s->layer_types, LAYER_LINEAR);
}

void model_settings(json_object *out, const model_spec *spec)
{
    task_config_of(spec->family->task)->add_settings(out, spec);
}

bool setting_affects_shapes(const char *key)
{
    const bool of_encoder = strncmp(key, STACK, strlen(STACK)) == 0;
    settings_sink sink = {.asked = of_encoder ? strrchr(key, '.') + 1 : key};
    if (of_encoder) {
        add_encoder_settings(&sink, &(encoder_spec){0});
        return sink.affects_shapes;
    }
    const model_spec blank = {0};
    add_sizes_and_feed_forward(&sink, &blank);
    add_mixer_settings(&sink, &blank);
    return sink.affects_shapes || strcmp(key, "model.model_type") == 0 ||
           strcmp(key, DENSE_LAYERS) == 0 || strcmp(key, LINEAR_LAYERS) == 0 ||
           strcmp(key, CLASSES) == 0;
}
