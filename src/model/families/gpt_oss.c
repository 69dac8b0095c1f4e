/* gpt-oss. */
#include "model/families/families.h"

/* clang-format off */
const family gpt_oss_family = {
    "gpt_oss", "GptOssForCausalLM", .defaults = JSON(
        "vocab_size": 201088, "hidden_size": 2880, "intermediate_size": 2880,
        "num_hidden_layers": 36, "num_attention_heads": 64, "num_key_value_heads": 8,
        "head_dim": 64, "attention_bias": true, "sliding_window": 128, "layer_types": null,
        "max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "rope_theta": 1.5e5,
        "rope_parameters": {"rope_type": "yarn", "factor": 32.0, "truncate": false,
                            "original_max_position_embeddings": 4096},
        "num_local_experts": 128, "num_experts_per_tok": 4, "swiglu_alpha": 1.702,
        "swiglu_limit": 7.0, "router_aux_loss_coef": 0.001),
    .layer_types = {SLIDING_EVEN},
    .attention = {ATTENTION_BIAS, .sinks = true},
    .moe = {"num_local_experts", "intermediate_size", .normalizes_gates = ALWAYS, .biases = true,
            .saves_stacked = true, .saves_transposed = true, .excessive_aux_coef = 0.9},
    .activation = ACTIVATION_CLAMPED_SWIGLU,
    .names = {{"mlp.gate.", "mlp.router."}}};
/* clang-format on */
