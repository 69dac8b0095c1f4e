/* Gemma 4's text model. */
#include "model/families/families.h"

/* clang-format off */
const family gemma4_text_family = {
    "gemma4_text", "Gemma4ForCausalLM", .defaults = JSON(
        "vocab_size": 262144, "hidden_size": 2304, "intermediate_size": 9216,
        "num_hidden_layers": 30, "num_attention_heads": 8, "num_key_value_heads": 4,
        "head_dim": 256, "global_head_dim": 512, "num_global_key_value_heads": null,
        "attention_k_eq_v": false, "attention_bias": false, "use_bidirectional_attention": null,
        "sliding_window": 512, "layer_types": null, "max_position_embeddings": 131072,
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
            "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25,
                               "rope_theta": 1e6}},
        "hidden_activation": "gelu_pytorch_tanh", "final_logit_softcapping": null,
        "enable_moe_block": false, "num_experts": null, "top_k_experts": null,
        "moe_intermediate_size": null, "hidden_size_per_layer_input": 256,
        "vocab_size_per_layer_input": 262144, "num_kv_shared_layers": 0,
        "use_double_wide_mlp": false, "tie_word_embeddings": true, "pad_token_id": 0,
        "bos_token_id": 2, "eos_token_id": 1),
    .layer_types = {SLIDING_FIVE_OF_SIX},
    .attention = {ATTENTION_BIAS, .qk_norm = QK_NORM_EACH_HEAD, .unscaled = true,
                  .normalizes_values = true, .by_layer_type = true},
    .moe = {"num_experts", "moe_intermediate_size", DENSE_LAYERS_ALL_OR_NONE,
            SHARED_EXPERT_PARALLEL, .normalizes_gates = ALWAYS, .top_k_key = "top_k_experts",
            .expert_scales = true, .saves_stacked = true},
    .activation = ACTIVATION_GEGLU_TANH, .activation_key = "hidden_activation",
    .norm_place = NORM_AROUND, .layer_scalar = true, .scales_embeddings = true, .caps_logits = true,
    .unsupported_sizes = {"hidden_size_per_layer_input", "num_kv_shared_layers"},
    .names = {{"mlp.gate.per_expert_scale", "router.per_expert_scale"},
              {"mlp.gate.", "router.proj."},
              {"mlp.gate_norm.weight", "router.scale"},
              {"mlp.experts.", "experts."},
              {"mlp.shared_expert.", "mlp."}}};
/* clang-format on */
