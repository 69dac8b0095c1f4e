/* DeepSeek-V2 and V3, and the GLM that has their latent attention.
 *
 * The defaults also have `scoring_func`, `topk_method` and `moe_layer_freq`. The publishers' code
 * reads those keys, and transformers computes only the values that are given here. */
#include "model/families/families.h"

/* clang-format off */
const family deepseek_v2_family = {
    "deepseek_v2", "DeepseekV2ForCausalLM", .defaults = JSON(
        "vocab_size": 102400, "intermediate_size": 11008, "max_position_embeddings": 2048,
        "attention_bias": false, "mlp_bias": false, "q_lora_rank": 1536, "kv_lora_rank": 512,
        "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128,
        "first_k_dense_replace": 0, "moe_intermediate_size": 1407, "n_shared_experts": 2,
        "n_routed_experts": 64, "num_experts_per_tok": null, "n_group": null, "topk_group": null,
        "norm_topk_prob": false, "routed_scaling_factor": 1.0, "topk_method": "greedy",
        "scoring_func": "softmax", "moe_layer_freq": 1, "bos_token_id": 1, "eos_token_id": 2),
    .layer_types = {.mixer = MIXER_LATENT},
    .attention = {ATTENTION_BIAS, .interleaves_rope = ALWAYS, .heads_divide_width = true},
    .moe = {"n_routed_experts", "moe_intermediate_size", DENSE_LAYERS_FIRST, SHARED_EXPERT_COUNTED,
            .scaled_softmax_router = true},
    .mlp_bias = IF("mlp_bias"),
    .names = {{"mlp.shared_expert.", "mlp.shared_experts."}}};

const family deepseek_v3_family = {
    "deepseek_v3", "DeepseekV3ForCausalLM", .alias = "kimi_k2", .defaults = JSON(
        "vocab_size": 129280, "hidden_size": 7168, "intermediate_size": 18432,
        "num_hidden_layers": 61, "num_attention_heads": 128, "max_position_embeddings": 4096,
        "attention_bias": false, "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64, "v_head_dim": 128, "rope_interleave": true,
        "first_k_dense_replace": 3, "moe_intermediate_size": 2048, "n_shared_experts": 1,
        "n_routed_experts": 256, "num_experts_per_tok": 8, "n_group": 8, "topk_group": 4,
        "norm_topk_prob": true, "routed_scaling_factor": 2.5, "topk_method": "noaux_tc",
        "scoring_func": "sigmoid", "moe_layer_freq": 1, "bos_token_id": 0, "eos_token_id": 1),
    .layer_types = {.mixer = MIXER_LATENT},
    .attention = {ATTENTION_BIAS, .interleaves_rope = IF("rope_interleave")},
    .moe = {"n_routed_experts", "moe_intermediate_size", DENSE_LAYERS_FIRST, SHARED_EXPERT_COUNTED,
            .normalizes_gates = IF("norm_topk_prob"), .deepseek_router = true},
    .names = {{"mlp.shared_expert.", "mlp.shared_experts."}},
    .mtp_marker = "eh_proj.weight"};

const family glm4_moe_lite_family = {
    "glm4_moe_lite", "Glm4MoeLiteForCausalLM", .defaults = JSON(
        "vocab_size": 154880, "hidden_size": 2048, "intermediate_size": 10240,
        "num_hidden_layers": 47, "num_attention_heads": 20, "max_position_embeddings": 202752,
        "rms_norm_eps": 1e-5, "attention_bias": false, "q_lora_rank": 768, "kv_lora_rank": 512,
        "qk_nope_head_dim": 192, "qk_rope_head_dim": 64, "v_head_dim": 256,
        "rope_interleave": true, "mlp_layer_types": null, "moe_intermediate_size": 1536,
        "n_shared_experts": 1, "n_routed_experts": 64, "num_experts_per_tok": 4, "n_group": 1,
        "topk_group": 1, "norm_topk_prob": true, "routed_scaling_factor": 1.8,
        "topk_method": "noaux_tc", "scoring_func": "sigmoid", "moe_layer_freq": 1,
        "bos_token_id": 0, "eos_token_id": 1),
    .layer_types = {.mixer = MIXER_LATENT},
    .attention = {ATTENTION_BIAS, .interleaves_rope = IF("rope_interleave")},
    .moe = {"n_routed_experts", "moe_intermediate_size", DENSE_LAYERS_TYPED, SHARED_EXPERT_COUNTED,
            .normalizes_gates = IF("norm_topk_prob"), .deepseek_router = true},
    .names = {{"mlp.shared_expert.", "mlp.shared_experts."}},
    .mtp_marker = "eh_proj.weight"};
/* clang-format on */
