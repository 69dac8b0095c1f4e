/* GLM-4.5 and its successors with grouped-query attention. */
#include "model/families/families.h"

/* clang-format off */
const family glm4_moe_family = {
    "glm4_moe", "Glm4MoeForCausalLM", .defaults = JSON(
        "vocab_size": 151552, "intermediate_size": 10944, "num_hidden_layers": 46,
        "num_attention_heads": 96, "num_key_value_heads": 8, "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5, "attention_bias": false, "use_qk_norm": false,
        "partial_rotary_factor": 0.5, "first_k_dense_replace": 1, "moe_intermediate_size": 1408,
        "n_shared_experts": 1, "n_routed_experts": 128, "num_experts_per_tok": 8, "n_group": 1,
        "topk_group": 1, "norm_topk_prob": true, "routed_scaling_factor": 1.0),
    .attention = {.qkv_bias = IF("attention_bias"), .qk_norm = QK_NORM_EACH_HEAD,
                  .qk_norm_key = "use_qk_norm", .partial_rope = true},
    .moe = {"n_routed_experts", "moe_intermediate_size", DENSE_LAYERS_FIRST, SHARED_EXPERT_COUNTED,
            .normalizes_gates = IF("norm_topk_prob"), .deepseek_router = true},
    .names = {{"mlp.shared_expert.", "mlp.shared_experts."}},
    .mtp_marker = "eh_proj.weight"};
/* clang-format on */
