/* Granite, with experts and without. */
#include "model/families/families.h"

/* clang-format off */
const family granitemoe_family = {
    "granitemoe", "GraniteMoeForCausalLM", .defaults = JSON(
        "intermediate_size": 11008, "max_position_embeddings": 2048, "attention_bias": false,
        "embedding_multiplier": 1.0, "attention_multiplier": 1.0, "residual_multiplier": 1.0,
        "logits_scaling": 1.0, "num_local_experts": 8, "num_experts_per_tok": 2,
        "router_aux_loss_coef": 0.001, "bos_token_id": 1, "eos_token_id": 2),
    .attention = {ATTENTION_BIAS},
    .moe = {"num_local_experts", "intermediate_size", .normalizes_gates = ALWAYS,
            .saves_stacked = true},
    .multipliers = true,
    .names = {{"mlp.gate.", "block_sparse_moe.router.layer.", "block_sparse_moe.router."},
              {"mlp.experts.gate_up_proj", "block_sparse_moe.input_linear.weight",
               "block_sparse_moe.experts.gate_up_proj"},
              {"mlp.experts.down_proj", "block_sparse_moe.output_linear.weight",
               "block_sparse_moe.experts.down_proj"}}};

const family granite_family = {
    "granite", "GraniteForCausalLM", .defaults = JSON(
        "intermediate_size": 11008, "max_position_embeddings": 2048, "attention_bias": false,
        "mlp_bias": false, "embedding_multiplier": 1.0, "attention_multiplier": 1.0,
        "residual_multiplier": 1.0, "logits_scaling": 1.0, "bos_token_id": 1, "eos_token_id": 2),
    .attention = {ATTENTION_BIAS},
    .mlp_bias = IF("mlp_bias"),
    .multipliers = true,
    .upcycles_to = "granitemoe"};
/* clang-format on */
