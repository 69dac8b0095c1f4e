/* Derives the config of the MoE model that upcycling makes from a dense model. */
#include "config/upcycled.h"

#include "model/task.h"

static moiety_status reject_family(const family *f, const char *folder, moiety_error *err)
{
    if (f->task != TASK_LANGUAGE_MODEL)
        error_set(err, "%s classifies images", folder);
    else
        error_set(err, "%s is a %s, which %s", folder, f->model_type,
                  family_has_experts(f) ? "is a family with experts" : "cannot be upcycled");
    error_append(err, "; upcycle a dense model of one of these types:");
    for (size_t i = 0, listed = 0; family_at(i); i++) {
        if (family_at(i)->upcycles_to)
            error_append(err, "%s %s", listed++ ? "," : "", family_at(i)->model_type);
    }
    return MOIETY_BAD_INPUT;
}

/* Removes the keys that only the dense family has. It also removes keys that the dense model may
 * ignore, but that would take effect in the MoE family. */
static void remove_keys(json_object *values, const family *dense, const family *moe)
{
    static const char *const ignored_keys[] = {
        "pretraining_tp", "is_llama_config", "router_jitter_noise",
        "attention_bias", "mlp_bias",        "layer_types"};
    json_object *dense_defaults = config_defaults(dense), *moe_defaults = config_defaults(moe),
                *unused;
    const char *key;
    JSON_FOREACH (dense_defaults, key, unused) {
        if (!json_has(moe_defaults, key)) json_remove(values, key);
    }
    for (size_t i = 0; i < COUNT_OF(ignored_keys); i++) json_remove(values, ignored_keys[i]);
    for (const char *const *count = expert_count_keys; *count; count++) json_remove(values, *count);
    json_object_put(dense_defaults);
    json_object_put(moe_defaults);
}

static void set_integer(json_object *values, const char *key, int64_t value)
{
    json_object_object_add(values, key, json_object_new_int64(value));
}

/* Does nothing if `key` is NULL. */
static void set_flag(json_object *values, const char *key, bool value)
{
    if (key) json_object_object_add(values, key, json_object_new_boolean(value));
}

static const attention_spec *attention_of(const model_spec *spec)
{
    return &spec->mixers[LAYER_FULL].attention;
}

static int64_t window_at(const model_spec *spec, int64_t layer)
{
    return block_at(spec, layer).mixer.attention.window;
}

static void set_attention_keys(json_object *values, const model_spec *dense, const family *moe)
{
    set_flag(values, moe->attention.qkv_bias.key, attention_of(dense)->qkv_bias);
    if (moe->layer_types.pattern == FULL_ALL) return;
    int64_t window = 0;
    json_object *types = json_object_new_array();
    for (int64_t layer = 0; layer < dense->layers; layer++) {
        window = max_i64(window, window_at(dense, layer));
        json_object_array_add(types,
                              json_object_new_string(window_at(dense, layer) ? "sliding_attention"
                                                                             : "full_attention"));
    }
    set_flag(values, moe->layer_types.window_key, window > 0);
    json_object_object_add(values, "sliding_window", window ? json_object_new_int64(window) : NULL);
    if (family_has_layer_types(moe))
        json_object_object_add(values, "layer_types", json_object_get(types));
    json_object_put(types);
}

static void set_expert_keys(json_object *values, const moe_parts *parts, int64_t hidden,
                            int64_t experts, int64_t top_k)
{
    set_integer(values, parts->count_key, experts);
    set_integer(values, "num_experts_per_tok", top_k);
    set_integer(values, parts->hidden_key, hidden);
    set_flag(values, parts->normalizes_gates.key, true);
    if (parts->shared_expert == SHARED_EXPERT_GATED)
        set_integer(values, "shared_expert_intermediate_size", hidden);
    if (parts->dense_layers != DENSE_LAYERS_LISTED) return;
    set_integer(values, "decoder_sparse_step", 1);
    json_object_object_add(values, "mlp_only_layers", json_object_new_array());
}

static moiety_status check_same_outputs(const model_spec *dense, const model_spec *moe,
                                        const char *folder, moiety_error *err)
{
    const char *moe_type = moe->family->model_type;
    const bool loses_attention_bias =
        attention_of(dense)->qkv_bias != attention_of(moe)->qkv_bias ||
        attention_of(dense)->out_bias != attention_of(moe)->out_bias;
    if (loses_attention_bias || dense->dense_mlp.expert.bias)
        return REFUSE(err,
                      "%s has %s, and a %s does not have those biases, so its outputs would "
                      "differ; upcycle a model without them",
                      folder, loses_attention_bias ? "attention_bias" : "mlp_bias", moe_type);
    for (int64_t layer = 0; layer < dense->layers; layer++) {
        if (window_at(dense, layer) != window_at(moe, layer))
            return REFUSE(
                err,
                "%s has a sliding window in only some layers, and a %s has it in all or none, so "
                "its outputs would differ; upcycle a model whose layer_types are all the same",
                folder, moe_type);
    }
    return MOIETY_OK;
}

moiety_status config_upcycle(json_object **saved, model_spec *moe, const model_config *config,
                             const model_spec *dense, int64_t experts, int64_t top_k,
                             const char *folder, moiety_error *err)
{
    const family *moe_family = family_named(dense->family->upcycles_to);
    if (!moe_family) return reject_family(dense->family, folder, err);
    /* The saved config has every key explicitly, which matters because the two families have
     * different defaults. */
    json_object *values = config_for_saving(config, dense);
    remove_keys(values, dense->family, moe_family);
    json_object_object_add(values, "model_type", json_object_new_string(moe_family->model_type));
    set_attention_keys(values, dense, moe_family);
    set_expert_keys(values, &moe_family->moe, dense->dense_mlp.expert.hidden, experts, top_k);

    model_config upcycled = {0};
    moiety_status status = config_add_copy(&upcycled, values, NULL, "the upcycled model", err);
    if (!status) status = config_describe(&upcycled, moe, NULL, err);
    if (!status) status = check_same_outputs(dense, moe, folder, err);
    if (!status) *saved = config_for_saving(&upcycled, moe);
    config_free(&upcycled);
    json_object_put(values);
    return status;
}
