/* MiniMax-M2. */
#include "model/families/families.h"

/* clang-format off */
const family minimax_m2_family = {
    "minimax_m2", "MiniMaxM2ForCausalLM", .defaults = JSON(
        "vocab_size": 200064, "hidden_size": 3072, "intermediate_size": 1536,
        "num_hidden_layers": 62, "num_attention_heads": 48, "num_key_value_heads": 8,
        "head_dim": 128, "rotary_dim": null, "max_position_embeddings": 196608, "rope_theta": 5e6,
        "num_local_experts": 256, "num_experts_per_tok": 8, "router_jitter_noise": 0.0,
        "router_aux_loss_coef": 0.001, "bos_token_id": 200034, "eos_token_id": 200020),
    .attention = {.qk_norm = QK_NORM_ALL_HEADS, .partial_rope = true,
                  .rope_width_key = "rotary_dim"},
    .moe = {"num_local_experts", "intermediate_size", .normalizes_gates = ALWAYS,
            .sigmoid_router = true, .jitter = true},
    .names = {{"mlp.gate.e_score_correction_bias", "block_sparse_moe.e_score_correction_bias",
               "mlp.e_score_correction_bias"},
              {"mlp.gate.", "block_sparse_moe.gate.", "mlp.gate."},
              {"mlp.experts.#.gate_proj.", "block_sparse_moe.experts.#.w1."},
              {"mlp.experts.#.up_proj.", "block_sparse_moe.experts.#.w3."},
              {"mlp.experts.#.down_proj.", "block_sparse_moe.experts.#.w2."}}};
/* clang-format on */
