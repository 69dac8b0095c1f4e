/* Reads the config keys for the feed-forward part: dense MLPs, experts and the router. */
#include "config/keys.h"
#include "config/router_keys.h"

/* Returns the key that holds the number of experts. If the config has several of the alternative
 * keys, their values must agree. */
static const char *find_expert_count_key(key_reader *r, const family *f)
{
    const char *found = key_is_given(r, f->moe.count_key) ? f->moe.count_key : NULL;
    for (const char *const *key = expert_count_keys; *key; key++) {
        if (!key_is_given(r, *key)) continue;
        if (!found) found = *key;
        REQUIRE(r, json_object_equal(key_given(r, *key), key_given(r, found)), *key,
                ", but %s is %s and means the same; keep one", found,
                json_quote(key_given(r, found)).text);
    }
    return found ? found : f->moe.count_key;
}

static void mark_listed_dense_layers(key_reader *r, model_spec *spec)
{
    const int64_t sparse_step = key_integer_or(r, "decoder_sparse_step", 1, INT32_MAX, 1);
    for (int64_t layer = 0; layer < spec->layers; layer++) {
        if ((layer + 1) % sparse_step != 0) spec->is_dense[layer] = true;
    }
    const json_object *listed = key_given(r, "mlp_only_layers");
    bool valid = !listed || json_object_is_type(listed, json_type_array);
    for (size_t i = 0; i < json_item_count(listed); i++) {
        const int64_t layer = json_as_int(json_item(listed, i));
        valid &= json_object_is_type(json_item(listed, i), json_type_int) && layer >= 0;
        if (layer >= 0 && layer < spec->layers) spec->is_dense[layer] = true;
    }
    REQUIRE(r, valid, "mlp_only_layers", "; use a list of layers, counted from 0");
}

static void mark_typed_dense_layers(key_reader *r, model_spec *spec)
{
    const json_object *types = key_given(r, "mlp_layer_types");
    const json_object *first = key_given(r, "first_k_dense_replace");
    REQUIRE(r, types || !first || json_as_double(first) == 1, "first_k_dense_replace",
            ", but transformers ignores it in %s; list dense or sparse for each layer in "
            "mlp_layer_types",
            spec->family->model_type);
    bool valid = !types || json_item_count(types) == (size_t)spec->layers;
    for (int64_t layer = 0; layer < spec->layers; layer++) {
        const json_object *type = json_item(types, (size_t)layer);
        spec->is_dense[layer] = types ? string_equals(type, "dense") : layer == 0;
        valid &= !types || spec->is_dense[layer] || string_equals(type, "sparse");
    }
    REQUIRE(r, valid, "mlp_layer_types",
            "; give dense or sparse for each of the %lld layers, or null", (long long)spec->layers);
}

static void mark_dense_layers(key_reader *r, model_spec *spec)
{
    const dense_layer_rule rule = spec->family->moe.dense_layers;
    const int64_t first = rule == DENSE_LAYERS_FIRST
                              ? key_integer_or(r, "first_k_dense_replace", 0, INT32_MAX, 0)
                              : 0;
    for (int64_t layer = 0; layer < spec->layers; layer++) {
        if (!spec->moe.experts || layer < first) spec->is_dense[layer] = true;
    }
    if (rule == DENSE_LAYERS_LISTED) mark_listed_dense_layers(r, spec);
    if (rule == DENSE_LAYERS_TYPED) mark_typed_dense_layers(r, spec);
}

static mlp_spec read_shared_expert(key_reader *r, shared_expert_kind kind, int64_t expert_hidden)
{
    mlp_spec shared = {.has_sigmoid_gate = kind == SHARED_EXPERT_GATED};
    if (kind == SHARED_EXPERT_GATED)
        shared.expert.hidden = key_size(r, "shared_expert_intermediate_size", MAX_SIZE);
    if (kind == SHARED_EXPERT_PARALLEL)
        shared.expert.hidden = key_size(r, "intermediate_size", MAX_SIZE);
    if (kind == SHARED_EXPERT_COUNTED)
        shared.expert.hidden =
            expert_hidden * key_integer(r, "n_shared_experts", 1, MAX_SIZE / expert_hidden);
    return shared;
}

static experts_spec read_mlp(key_reader *r, const family *f, const char *hidden_key)
{
    experts_spec mlp = {key_size(r, hidden_key, MAX_SIZE), f->activation};
    if (f->activation != ACTIVATION_CLAMPED_SWIGLU) return mlp;
    mlp.alpha = (float)key_number(r, "swiglu_alpha", 0);
    mlp.limit = (float)key_number(r, "swiglu_limit", 0);
    return mlp;
}

static void check_activation(key_reader *r, const family *f)
{
    const bool is_gelu = f->activation == ACTIVATION_GEGLU_TANH;
    const char *key = f->activation_key ? f->activation_key : "hidden_act";
    const char *name = is_gelu ? "gelu_pytorch_tanh" : "silu";
    REQUIRE(r,
            string_equals(key_value(r, key), name) ||
                string_equals(key_value(r, key), is_gelu ? "gelu_new" : "swish"),
            key, "; this version supports only %s in %s", name, f->model_type);
}

static void read_experts(key_reader *r, model_spec *spec, const char *count_key)
{
    const moe_parts *parts = &spec->family->moe;
    moe_spec *moe = &spec->moe;
    const char *top_k_key = parts->top_k_key ? parts->top_k_key : "num_experts_per_tok";
    moe->router.top_k = key_size(r, top_k_key, MAX_EXPERTS);
    REQUIRE(r, moe->router.top_k <= moe->experts, top_k_key, ", more than %s; use 1 to %lld",
            count_key, (long long)moe->experts);
    moe->expert = read_mlp(r, spec->family, parts->hidden_key);
    moe->router.has_bias = moe->expert.bias = parts->biases;
    moe->router.has_expert_scales = parts->expert_scales;
    moe->router.scoring = (scoring){.normalise = key_enables_part(r, parts->normalizes_gates),
                                    .scale = 1,
                                    .groups = 1,
                                    .top_groups = 1};
    moe->router.has_selection_bias = moe->router.scoring.sigmoid = parts->sigmoid_router;
    if (parts->deepseek_router) read_deepseek_router(r, spec);
    if (parts->scaled_softmax_router) read_scaled_softmax_router(r, spec);
    spec->shared_expert = read_shared_expert(r, parts->shared_expert, moe->expert.hidden);
    spec->shared_expert.expert.bias = key_enables_part(r, spec->family->mlp_bias);
    spec->shared_expert.expert.activation = spec->family->activation;
    if (parts->jitter) spec->jitter = key_number(r, "router_jitter_noise", 0);
    if (key_is_given(r, "router_aux_loss_coef")) key_number(r, "router_aux_loss_coef", 0);
}

void describe_feed_forward(key_reader *r, model_spec *spec)
{
    const family *f = spec->family;
    check_activation(r, f);
    const bool has_experts =
        family_has_experts(f) && (f->moe.dense_layers != DENSE_LAYERS_ALL_OR_NONE ||
                                  key_flag_or(r, "enable_moe_block", false));
    const char *count_key = has_experts ? find_expert_count_key(r, f) : NULL;
    const int64_t min_experts = f->moe.dense_layers == DENSE_LAYERS_LISTED ? 0 : 1;
    if (count_key)
        spec->moe.experts =
            key_bounded_size(r, note_if_defaulted(r, count_key), min_experts, MAX_EXPERTS);
    mark_dense_layers(r, spec);
    const int64_t routed = routed_layers(spec);
    if (routed)
        read_experts(r, spec, count_key);
    else
        spec->moe.experts = 0;
    if (routed == spec->layers) return;
    spec->dense_mlp.expert = read_mlp(r, f, "intermediate_size");
    spec->dense_mlp.expert.bias = key_enables_part(r, f->mlp_bias);
}
