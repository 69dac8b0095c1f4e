/* The keys of a config that describe the feed-forward part: dense layers, experts and the router.
 */
#include "config/keys.h"

/* Under any of its names, which must agree. */
static const char *count_key(key_reader *r, const family *f)
{
    const char *found = key_is_given(r, f->count_key) ? f->count_key : NULL;
    for (const char *const *key = expert_count_keys; *key; key++) {
        if (!key_is_given(r, *key)) continue;
        if (!found) found = *key;
        REQUIRE(r, json_object_equal(key_given(r, *key), key_given(r, found)), *key,
                ", but %s is %s and means the same; keep one", found,
                json_quote(key_given(r, found)).text);
    }
    return found ? found : f->count_key;
}

static void mark_dense_layers(key_reader *r, model_spec *spec)
{
    const int64_t first = key_integer_or(r, "first_k_dense_replace", 0, INT32_MAX, 0);
    const int64_t every = key_integer_or(r, "decoder_sparse_step", 1, INT32_MAX, 1);
    for (int64_t layer = 0; layer < spec->layers; layer++) {
        if (!spec->moe.experts || layer < first || (layer + 1) % every != 0)
            spec->traits[layer] |= LAYER_DENSE;
    }
    const json_object *listed =
        family_has(r, "mlp_only_layers") ? key_given(r, "mlp_only_layers") : NULL;
    bool sound = !listed || json_object_is_type(listed, json_type_array);
    for (size_t i = 0; i < json_item_count(listed); i++) {
        const int64_t layer = json_as_int(json_item(listed, i));
        sound &= json_object_is_type(json_item(listed, i), json_type_int) && layer >= 0;
        if (layer >= 0 && layer < spec->layers) spec->traits[layer] |= LAYER_DENSE;
    }
    REQUIRE(r, sound, "mlp_only_layers", "; use a list of layers, counted from 0");
}

static void read_groups(key_reader *r, moe_spec *moe)
{
    scoring *rule = &moe->scoring;
    rule->groups = key_integer_or(r, "n_group", 1, MAX_EXPERTS, 1);
    rule->top_groups = key_integer_or(r, "topk_group", 1, rule->groups, 1);
    const int64_t size = moe->experts / rule->groups;
    REQUIRE(r, !family_has(r, "n_group") || (moe->experts % rule->groups == 0 && size >= 2),
            "n_group",
            ", which does not cut %lld experts into equal groups of 2 or more; change either",
            (long long)moe->experts);
    REQUIRE(r, moe->top_k <= rule->top_groups * size, "num_experts_per_tok",
            ", more than topk_group's groups hold; use 1 to %lld",
            (long long)(rule->top_groups * size));
}

static void read_experts(key_reader *r, model_spec *spec, const char *count)
{
    moe_spec *moe = &spec->moe;
    moe->top_k = key_size(r, "num_experts_per_tok", MAX_EXPERTS);
    REQUIRE(r, moe->top_k <= moe->experts, "num_experts_per_tok", ", more than %s; use 1 to %lld",
            count, (long long)moe->experts);
    const bool has_own_width = family_has(r, "moe_intermediate_size");
    moe->hidden =
        key_size(r, has_own_width ? "moe_intermediate_size" : "intermediate_size", MAX_SIZE);
    moe->scoring = (scoring){spec->family->sigmoid, key_flag_or(r, "norm_topk_prob", true),
                             (float)key_number_or(r, "routed_scaling_factor", 1e-30, 1)};
    read_groups(r, moe);

    spec->shared_gated = family_has(r, "shared_expert_intermediate_size");
    if (spec->shared_gated)
        spec->shared_hidden = key_size(r, "shared_expert_intermediate_size", MAX_SIZE);
    if (family_has(r, "n_shared_experts"))
        spec->shared_hidden =
            moe->hidden * key_integer(r, "n_shared_experts", 1, MAX_SIZE / moe->hidden);
    spec->jitter = key_number_or(r, "router_jitter_noise", 0, 0);
    if (key_is_given(r, "router_aux_loss_coef") || family_has(r, "router_aux_loss_coef"))
        key_number(r, "router_aux_loss_coef", 0);
}

void describe_feed_forward(key_reader *r, model_spec *spec)
{
    const json_object *activation_name = key_value(r, "hidden_act");
    REQUIRE(r, is_text(activation_name, "silu") || is_text(activation_name, "swish"), "hidden_act",
            "; this version computes only silu");
    const char *count = spec->family->count_key ? count_key(r, spec->family) : NULL;
    if (count)
        spec->moe.experts = key_limited(r, key_noted(r, count),
                                        family_has(r, "mlp_only_layers") ? 0 : 1, MAX_EXPERTS);
    mark_dense_layers(r, spec);
    const int64_t routed = routed_layers(spec);
    if (routed)
        read_experts(r, spec, count);
    else
        spec->moe.experts = 0;
    if (routed == spec->layers) return;
    spec->mlp_hidden = key_size(r, "intermediate_size", MAX_SIZE);
    spec->mlp_bias = key_flag_or(r, "mlp_bias", false);
}
