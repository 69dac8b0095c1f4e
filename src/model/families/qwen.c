/* Qwen2 and Qwen3, with experts and without. */
#include "model/families/families.h"

/* clang-format off */
const family qwen2_moe_family = {
    "qwen2_moe", "Qwen2MoeForCausalLM", .defaults = JSON(
        "vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 5632,
        "num_hidden_layers": 24, "num_attention_heads": 16, "num_key_value_heads": 16,
        "max_position_embeddings": 32768, "qkv_bias": true, "use_sliding_window": false,
        "sliding_window": 4096, "max_window_layers": 28, "layer_types": null,
        "decoder_sparse_step": 1, "mlp_only_layers": [], "moe_intermediate_size": 1408,
        "shared_expert_intermediate_size": 5632, "num_experts": 60, "num_experts_per_tok": 4,
        "norm_topk_prob": false, "router_aux_loss_coef": 0.001),
    .layer_types = {SLIDING_EVEN_BELOW_MAX, .window_key = "use_sliding_window"},
    .attention = {.qkv_bias = IF("qkv_bias")},
    .moe = {"num_experts", "moe_intermediate_size", DENSE_LAYERS_LISTED, SHARED_EXPERT_GATED,
            .normalizes_gates = IF("norm_topk_prob")}};

const family qwen3_moe_family = {
    "qwen3_moe", "Qwen3MoeForCausalLM", .defaults = JSON(
        "vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 6144,
        "num_hidden_layers": 24, "num_key_value_heads": 4, "max_position_embeddings": 32768,
        "attention_bias": false, "use_sliding_window": false, "sliding_window": 4096,
        "decoder_sparse_step": 1, "mlp_only_layers": [], "moe_intermediate_size": 768,
        "num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": false,
        "router_aux_loss_coef": 0.001),
    .layer_types = {SLIDING_ALL, .window_key = "use_sliding_window"},
    .attention = {ATTENTION_BIAS, .qk_norm = QK_NORM_EACH_HEAD},
    .moe = {"num_experts", "moe_intermediate_size", DENSE_LAYERS_LISTED,
            .normalizes_gates = IF("norm_topk_prob")}};

const family qwen2_family = {
    "qwen2", "Qwen2ForCausalLM", .defaults = JSON(
        "vocab_size": 151936, "intermediate_size": 22016, "num_key_value_heads": 32,
        "max_position_embeddings": 32768, "use_sliding_window": false, "sliding_window": 4096,
        "max_window_layers": 28, "layer_types": null),
    .layer_types = {SLIDING_FROM_MAX, .window_key = "use_sliding_window"},
    .attention = {.qkv_bias = ALWAYS},
    .upcycles_to = "qwen2_moe"};

const family qwen3_family = {
    "qwen3", "Qwen3ForCausalLM", .defaults = JSON(
        "vocab_size": 151936, "intermediate_size": 22016, "num_key_value_heads": 32,
        "head_dim": 128, "max_position_embeddings": 32768, "attention_bias": false,
        "use_sliding_window": false, "sliding_window": 4096, "max_window_layers": 28,
        "layer_types": null),
    .layer_types = {SLIDING_FROM_MAX, .window_key = "use_sliding_window"},
    .attention = {ATTENTION_BIAS, .qk_norm = QK_NORM_EACH_HEAD},
    .upcycles_to = "qwen3_moe"};
/* clang-format on */
