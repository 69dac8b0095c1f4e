/* Qwen3-Next and the text models of Qwen3.5, in which most layers are gated delta-nets. */
#include "model/families/families.h"

/* clang-format off */
#define MEMBERS(...) #__VA_ARGS__
#define HYBRID_DEFAULTS(...) "{" #__VA_ARGS__ "," MEMBERS( \
    "num_attention_heads": 16, "head_dim": 256, "attention_bias": false, \
    "partial_rotary_factor": 0.25, "max_position_embeddings": 32768, "layer_types": null, \
    "full_attention_interval": 4, "linear_num_key_heads": 16, "linear_num_value_heads": 32, \
    "linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_conv_kernel_dim": 4) "}"
#define HYBRID_LAYERS LINEAR_BETWEEN_INTERVAL, .linear_mixer = MIXER_DELTA_NET
#define GATED_ATTENTION \
    ATTENTION_BIAS, .qk_norm = QK_NORM_EACH_HEAD, .partial_rope = true, .output_gate = true

const family qwen3_next_family = {
    "qwen3_next", "Qwen3NextForCausalLM", .defaults = HYBRID_DEFAULTS(
        "vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 5632,
        "num_hidden_layers": 48, "num_key_value_heads": 2, "decoder_sparse_step": 1,
        "mlp_only_layers": [], "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512, "num_experts": 512, "num_experts_per_tok": 10,
        "norm_topk_prob": true, "router_aux_loss_coef": 0.001),
    .layer_types = {HYBRID_LAYERS, .grouped_by_key_head = true},
    .attention = {GATED_ATTENTION},
    .moe = {"num_experts", "moe_intermediate_size", DENSE_LAYERS_LISTED, SHARED_EXPERT_GATED,
            .normalizes_gates = IF("norm_topk_prob")},
    .norm = RMS_NORM_ZERO_CENTERED, .carried_prefixes = "mtp."};

const family qwen3_5_moe_text_family = {
    "qwen3_5_moe_text", "Qwen3_5MoeForCausalLM", .defaults = HYBRID_DEFAULTS(
        "vocab_size": 248320, "hidden_size": 2048, "num_hidden_layers": 40,
        "num_key_value_heads": 2, "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512, "num_experts": 256, "num_experts_per_tok": 8,
        "router_aux_loss_coef": 0.001),
    .layer_types = {HYBRID_LAYERS},
    .attention = {GATED_ATTENTION, .mrope = true},
    .moe = {"num_experts", "moe_intermediate_size", DENSE_LAYERS_NONE, SHARED_EXPERT_GATED,
            .normalizes_gates = ALWAYS, .fuses_adapters = true},
    .norm = RMS_NORM_ZERO_CENTERED, .carried_prefixes = "mtp."};

const family qwen3_5_text_family = {
    "qwen3_5_text", "Qwen3_5ForCausalLM", .defaults = HYBRID_DEFAULTS(
        "vocab_size": 248320, "intermediate_size": 12288, "num_key_value_heads": 4),
    .layer_types = {HYBRID_LAYERS},
    .attention = {GATED_ATTENTION, .mrope = true},
    .norm = RMS_NORM_ZERO_CENTERED, .carried_prefixes = "mtp."};
/* clang-format on */
