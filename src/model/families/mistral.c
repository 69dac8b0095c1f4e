/* Mixtral and Mistral. */
#include "model/families/families.h"

/* clang-format off */
const family mixtral_family = {
    "mixtral", "MixtralForCausalLM", .defaults = JSON(
        "intermediate_size": 14336, "num_key_value_heads": 8, "sliding_window": null,
        "num_local_experts": 8, "num_experts_per_tok": 2, "rms_norm_eps": 1e-5, "rope_theta": 1e6,
        "max_position_embeddings": 131072, "router_jitter_noise": 0.0,
        "router_aux_loss_coef": 0.001, "bos_token_id": 1, "eos_token_id": 2),
    .layer_types = {SLIDING_ALL},
    .moe = {"num_local_experts", "intermediate_size", .normalizes_gates = ALWAYS, .jitter = true},
    .names = {{"mlp.gate.", "block_sparse_moe.gate.", "mlp.gate."},
              {"mlp.experts.#.gate_proj.", "block_sparse_moe.experts.#.w1."},
              {"mlp.experts.#.up_proj.", "block_sparse_moe.experts.#.w3."},
              {"mlp.experts.#.down_proj.", "block_sparse_moe.experts.#.w2."}}};

const family mistral_family = {
    "mistral", "MistralForCausalLM", .defaults = JSON(
        "intermediate_size": 14336, "num_key_value_heads": 8, "sliding_window": 4096,
        "max_position_embeddings": 131072, "bos_token_id": 1, "eos_token_id": 2),
    .layer_types = {SLIDING_ALL},
    .upcycles_to = "mixtral"};
/* clang-format on */
