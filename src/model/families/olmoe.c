/* OLMoE. */
#include "model/families/families.h"

/* clang-format off */
const family olmoe_family = {
    "olmoe", "OlmoeForCausalLM", .defaults = JSON(
        "vocab_size": 50304, "hidden_size": 2048, "intermediate_size": 2048,
        "num_hidden_layers": 16, "num_attention_heads": 16, "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5, "attention_bias": false, "clip_qkv": null, "num_experts": 64,
        "num_experts_per_tok": 8, "norm_topk_prob": false, "router_aux_loss_coef": 0.01,
        "pad_token_id": 1, "eos_token_id": 50279),
    .attention = {ATTENTION_BIAS, .qk_norm = QK_NORM_ALL_HEADS, .clips_qkv = true,
                  .heads_divide_width = true, .heads_fill_width = true},
    .moe = {"num_experts", "intermediate_size", .normalizes_gates = IF("norm_topk_prob")}};
/* clang-format on */
