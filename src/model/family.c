/* The table of model families. */
#include "model/family.h"

#include "base/integer.h"

#include <string.h>

#define IN_LAYER(name) ("model.layers.#." name)
/* Spares the quotes their backslashes. */
#define JSON(...) "{" #__VA_ARGS__ "}"

static const char *const usual_names[ROLE_COUNT] = {
    [ROLE_EMBEDDING] = "model.embed_tokens.weight",
    [ROLE_ATTENTION_NORM] = IN_LAYER("input_layernorm.weight"),
    [ROLE_QUERY] = IN_LAYER("self_attn.q_proj.weight"),
    [ROLE_KEY] = IN_LAYER("self_attn.k_proj.weight"),
    [ROLE_VALUE] = IN_LAYER("self_attn.v_proj.weight"),
    [ROLE_QUERY_BIAS] = IN_LAYER("self_attn.q_proj.bias"),
    [ROLE_KEY_BIAS] = IN_LAYER("self_attn.k_proj.bias"),
    [ROLE_VALUE_BIAS] = IN_LAYER("self_attn.v_proj.bias"),
    [ROLE_QUERY_NORM] = IN_LAYER("self_attn.q_norm.weight"),
    [ROLE_KEY_NORM] = IN_LAYER("self_attn.k_norm.weight"),
    [ROLE_ATTENTION_OUT] = IN_LAYER("self_attn.o_proj.weight"),
    [ROLE_ATTENTION_OUT_BIAS] = IN_LAYER("self_attn.o_proj.bias"),
    [ROLE_MLP_NORM] = IN_LAYER("post_attention_layernorm.weight"),
    [ROLE_MLP_GATE] = IN_LAYER("mlp.gate_proj.weight"),
    [ROLE_MLP_UP] = IN_LAYER("mlp.up_proj.weight"),
    [ROLE_MLP_DOWN] = IN_LAYER("mlp.down_proj.weight"),
    [ROLE_MLP_GATE_BIAS] = IN_LAYER("mlp.gate_proj.bias"),
    [ROLE_MLP_UP_BIAS] = IN_LAYER("mlp.up_proj.bias"),
    [ROLE_MLP_DOWN_BIAS] = IN_LAYER("mlp.down_proj.bias"),
    [ROLE_SHARED_GATE] = IN_LAYER("mlp.shared_expert.gate_proj.weight"),
    [ROLE_SHARED_UP] = IN_LAYER("mlp.shared_expert.up_proj.weight"),
    [ROLE_SHARED_DOWN] = IN_LAYER("mlp.shared_expert.down_proj.weight"),
    [ROLE_SHARED_ROUTER] = IN_LAYER("mlp.shared_expert_gate.weight"),
    [ROLE_ROUTER] = IN_LAYER("mlp.gate.weight"),
    [ROLE_SELECTION_BIAS] = IN_LAYER("mlp.gate.e_score_correction_bias"),
    [ROLE_EXPERT_GATE] = IN_LAYER("mlp.experts.#.gate_proj.weight"),
    [ROLE_EXPERT_UP] = IN_LAYER("mlp.experts.#.up_proj.weight"),
    [ROLE_EXPERT_DOWN] = IN_LAYER("mlp.experts.#.down_proj.weight"),
    [ROLE_FINAL_NORM] = "model.norm.weight",
    [ROLE_HEAD] = "lm_head.weight",
};

static const char *const usual_stacked_names[ROLE_COUNT] = {
    [ROLE_EXPERT_GATE] = IN_LAYER("mlp.experts.gate_up_proj"),
    [ROLE_EXPERT_UP] = IN_LAYER("mlp.experts.gate_up_proj"),
    [ROLE_EXPERT_DOWN] = IN_LAYER("mlp.experts.down_proj"),
};

/* clang-format off */
const char family_common_defaults[] = JSON(
    "vocab_size": 32000, "hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32,
    "num_key_value_heads": null, "head_dim": null, "hidden_act": "silu", "rms_norm_eps": 1e-6,
    "rope_theta": 1e4, "initializer_range": 0.02, "tie_word_embeddings": false,
    "attention_dropout": 0.0, "pad_token_id": null, "bos_token_id": null, "eos_token_id": null);

static const family families[] = {
    {"mixtral", "MixtralForCausalLM", JSON(
         "intermediate_size": 14336, "num_key_value_heads": 8, "sliding_window": null,
         "num_local_experts": 8, "num_experts_per_tok": 2, "rms_norm_eps": 1e-5, "rope_theta": 1e6,
         "max_position_embeddings": 131072, "router_jitter_noise": 0.0,
         "router_aux_loss_coef": 0.001, "bos_token_id": 1, "eos_token_id": 2),
     "num_local_experts",
     .names = {[ROLE_ROUTER] = IN_LAYER("block_sparse_moe.gate.weight"),
               [ROLE_EXPERT_GATE] = IN_LAYER("block_sparse_moe.experts.#.w1.weight"),
               [ROLE_EXPERT_UP] = IN_LAYER("block_sparse_moe.experts.#.w3.weight"),
               [ROLE_EXPERT_DOWN] = IN_LAYER("block_sparse_moe.experts.#.w2.weight")},
     .stacked_names = {[ROLE_ROUTER] = IN_LAYER("mlp.gate.weight")}},

    {"qwen2_moe", "Qwen2MoeForCausalLM", JSON(
         "vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 5632,
         "num_hidden_layers": 24, "num_attention_heads": 16, "num_key_value_heads": 16,
         "max_position_embeddings": 32768, "qkv_bias": true, "use_sliding_window": false,
         "sliding_window": 4096, "max_window_layers": 28, "layer_types": null,
         "decoder_sparse_step": 1, "mlp_only_layers": [], "moe_intermediate_size": 1408,
         "shared_expert_intermediate_size": 5632, "num_experts": 60, "num_experts_per_tok": 4,
         "norm_topk_prob": false, "router_aux_loss_coef": 0.001),
     "num_experts"},

    {"qwen3_moe", "Qwen3MoeForCausalLM", JSON(
         "vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 6144,
         "num_hidden_layers": 24, "num_key_value_heads": 4, "max_position_embeddings": 32768,
         "attention_bias": false, "use_sliding_window": false, "sliding_window": 4096,
         "decoder_sparse_step": 1, "mlp_only_layers": [], "moe_intermediate_size": 768,
         "num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": false,
         "router_aux_loss_coef": 0.001),
     "num_experts", QK_NORM_EACH_HEAD},

    {"olmoe", "OlmoeForCausalLM", JSON(
         "vocab_size": 50304, "hidden_size": 2048, "intermediate_size": 2048,
         "num_hidden_layers": 16, "num_attention_heads": 16, "max_position_embeddings": 4096,
         "rms_norm_eps": 1e-5, "attention_bias": false, "clip_qkv": null, "num_experts": 64,
         "num_experts_per_tok": 8, "norm_topk_prob": false, "router_aux_loss_coef": 0.01,
         "pad_token_id": 1, "eos_token_id": 50279),
     "num_experts", QK_NORM_ALL_HEADS, .even_heads = true},

    {"granitemoe", "GraniteMoeForCausalLM", JSON(
         "intermediate_size": 11008, "max_position_embeddings": 2048, "attention_bias": false,
         "embedding_multiplier": 1.0, "attention_multiplier": 1.0, "residual_multiplier": 1.0,
         "logits_scaling": 1.0, "num_local_experts": 8, "num_experts_per_tok": 2,
         "router_aux_loss_coef": 0.001, "bos_token_id": 1, "eos_token_id": 2),
     "num_local_experts", .saves_stacked = true,
     .names = {[ROLE_ROUTER] = IN_LAYER("block_sparse_moe.router.layer.weight"),
               [ROLE_EXPERT_GATE] = IN_LAYER("block_sparse_moe.input_linear.weight"),
               [ROLE_EXPERT_UP] = IN_LAYER("block_sparse_moe.input_linear.weight"),
               [ROLE_EXPERT_DOWN] = IN_LAYER("block_sparse_moe.output_linear.weight")},
     .stacked_names = {[ROLE_ROUTER] = IN_LAYER("block_sparse_moe.router.weight"),
                       [ROLE_EXPERT_GATE] = IN_LAYER("block_sparse_moe.experts.gate_up_proj"),
                       [ROLE_EXPERT_UP] = IN_LAYER("block_sparse_moe.experts.gate_up_proj"),
                       [ROLE_EXPERT_DOWN] = IN_LAYER("block_sparse_moe.experts.down_proj")}},

    {"glm4_moe", "Glm4MoeForCausalLM", JSON(
         "vocab_size": 151552, "intermediate_size": 10944, "num_hidden_layers": 46,
         "num_attention_heads": 96, "num_key_value_heads": 8, "max_position_embeddings": 131072,
         "rms_norm_eps": 1e-5, "attention_bias": false, "use_qk_norm": false,
         "partial_rotary_factor": 0.5, "first_k_dense_replace": 1, "moe_intermediate_size": 1408,
         "n_shared_experts": 1, "n_routed_experts": 128, "num_experts_per_tok": 8, "n_group": 1,
         "topk_group": 1, "norm_topk_prob": true, "routed_scaling_factor": 1.0),
     "n_routed_experts", QK_NORM_EACH_HEAD, .plain_out = true, .sigmoid = true, .selection_bias = true,
     .draft_mark = IN_LAYER("eh_proj.weight"),
     .names = {[ROLE_SHARED_GATE] = IN_LAYER("mlp.shared_experts.gate_proj.weight"),
               [ROLE_SHARED_UP] = IN_LAYER("mlp.shared_experts.up_proj.weight"),
               [ROLE_SHARED_DOWN] = IN_LAYER("mlp.shared_experts.down_proj.weight")}},

    {"llama", "LlamaForCausalLM", JSON(
         "intermediate_size": 11008, "max_position_embeddings": 2048, "attention_bias": false,
         "mlp_bias": false, "bos_token_id": 1, "eos_token_id": 2),
     .even_heads = true},

    {"mistral", "MistralForCausalLM", JSON(
         "intermediate_size": 14336, "num_key_value_heads": 8, "sliding_window": 4096,
         "max_position_embeddings": 131072, "bos_token_id": 1, "eos_token_id": 2)},
};
/* clang-format on */

/* As in the state dict of moiety.torch.Stack. */
const family classifier_family = {
    "moiety_stack", .count_key = "number_of_experts", .saves_stacked = true,
    .names = {
        [ROLE_EMBEDDING] = "layers.0.patches.weight",
        [ROLE_EMBEDDING_BIAS] = "layers.0.patches.bias",
        [ROLE_CLASS_TOKEN] = "layers.0.positions.class_token",
        [ROLE_POSITIONS] = "layers.0.positions.weight",
        [ROLE_ATTENTION_NORM] = "layers.#.attention_norm.weight",
        [ROLE_ATTENTION_NORM_BIAS] = "layers.#.attention_norm.bias",
        [ROLE_QUERY] = "layers.#.attention.qkv.weight",
        [ROLE_QUERY_BIAS] = "layers.#.attention.qkv.bias",
        [ROLE_ATTENTION_OUT] = "layers.#.attention.out.weight",
        [ROLE_ATTENTION_OUT_BIAS] = "layers.#.attention.out.bias",
        [ROLE_MLP_NORM] = "layers.#.mlp_norm.weight",
        [ROLE_MLP_NORM_BIAS] = "layers.#.mlp_norm.bias",
        [ROLE_CLOSING_NORM] = "layers.#.final_norm.weight",
        [ROLE_CLOSING_NORM_BIAS] = "layers.#.final_norm.bias",
        [ROLE_MLP_GATE] = "layers.#.mlp.up.weight",
        [ROLE_MLP_DOWN] = "layers.#.mlp.down.weight",
        [ROLE_MLP_GATE_BIAS] = "layers.#.mlp.up.bias",
        [ROLE_MLP_DOWN_BIAS] = "layers.#.mlp.down.bias",
        [ROLE_ROUTER] = "layers.#.mlp.gate.weight",
        [ROLE_EXPERT_GATE] = "layers.#.mlp.experts.up_proj",
        [ROLE_EXPERT_DOWN] = "layers.#.mlp.experts.down_proj",
        [ROLE_EXPERT_GATE_BIAS] = "layers.#.mlp.experts.up_proj_bias",
        [ROLE_EXPERT_DOWN_BIAS] = "layers.#.mlp.experts.down_proj_bias",
        [ROLE_FINAL_NORM] = "norm.weight",
        [ROLE_FINAL_NORM_BIAS] = "norm.bias",
        [ROLE_HEAD] = "head.weight",
        [ROLE_HEAD_BIAS] = "head.bias",
    }};

const family *family_at(size_t index)
{
    return index < COUNT_OF(families) ? &families[index] : NULL;
}

const family *family_named(const char *model_type)
{
    for (const family *f = families; model_type && f < families + COUNT_OF(families); f++) {
        if (strcmp(model_type, f->model_type) == 0) return f;
    }
    return NULL;
}

const char *role_name(const family *f, tensor_role role)
{
    return f->names[role] ? f->names[role] : usual_names[role];
}

const char *role_stacked_name(const family *f, tensor_role role)
{
    if (f == &classifier_family) return NULL;
    return f->stacked_names[role] ? f->stacked_names[role] : usual_stacked_names[role];
}
