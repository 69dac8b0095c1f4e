/* The table of model families. */
#include "model/family.h"

#include "base/integer.h"

#include <string.h>

/* clang-format off */
#define JSON(...) "{" #__VA_ARGS__ "}" /* so that quotes need no backslashes */
#define ALWAYS {.always = true}
#define IF(flag) {.key = (flag)}
#define ATTENTION_BIAS .qkv_bias = IF("attention_bias"), .out_bias = IF("attention_bias")

const char family_common_defaults[] = JSON(
    "vocab_size": 32000, "hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32,
    "num_key_value_heads": null, "head_dim": null, "hidden_act": "silu", "rms_norm_eps": 1e-6,
    "rope_theta": 1e4, "initializer_range": 0.02, "tie_word_embeddings": false,
    "attention_dropout": 0.0, "pad_token_id": null, "bos_token_id": null, "eos_token_id": null);

static const family families[] = {
    {"mixtral", "MixtralForCausalLM", .defaults = JSON(
         "intermediate_size": 14336, "num_key_value_heads": 8, "sliding_window": null,
         "num_local_experts": 8, "num_experts_per_tok": 2, "rms_norm_eps": 1e-5, "rope_theta": 1e6,
         "max_position_embeddings": 131072, "router_jitter_noise": 0.0,
         "router_aux_loss_coef": 0.001, "bos_token_id": 1, "eos_token_id": 2),
     .attention = {.window = WINDOW_ALL_LAYERS},
     .moe = {"num_local_experts", "intermediate_size", .normalizes_gates = ALWAYS, .jitter = true},
     .names = {{"mlp.gate.", "block_sparse_moe.gate.", "mlp.gate."},
               {"mlp.experts.#.gate_proj.", "block_sparse_moe.experts.#.w1."},
               {"mlp.experts.#.up_proj.", "block_sparse_moe.experts.#.w3."},
               {"mlp.experts.#.down_proj.", "block_sparse_moe.experts.#.w2."}}},

    {"qwen2_moe", "Qwen2MoeForCausalLM", .defaults = JSON(
         "vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 5632,
         "num_hidden_layers": 24, "num_attention_heads": 16, "num_key_value_heads": 16,
         "max_position_embeddings": 32768, "qkv_bias": true, "use_sliding_window": false,
         "sliding_window": 4096, "max_window_layers": 28, "layer_types": null,
         "decoder_sparse_step": 1, "mlp_only_layers": [], "moe_intermediate_size": 1408,
         "shared_expert_intermediate_size": 5632, "num_experts": 60, "num_experts_per_tok": 4,
         "norm_topk_prob": false, "router_aux_loss_coef": 0.001),
     .attention = {.qkv_bias = IF("qkv_bias"),
                   .window = WINDOW_EVEN_LAYERS_BELOW_MAX, .window_key = "use_sliding_window"},
     .moe = {"num_experts", "moe_intermediate_size", DENSE_LAYERS_LISTED, SHARED_EXPERT_GATED,
             .normalizes_gates = IF("norm_topk_prob")}},

    {"qwen3_moe", "Qwen3MoeForCausalLM", .defaults = JSON(
         "vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 6144,
         "num_hidden_layers": 24, "num_key_value_heads": 4, "max_position_embeddings": 32768,
         "attention_bias": false, "use_sliding_window": false, "sliding_window": 4096,
         "decoder_sparse_step": 1, "mlp_only_layers": [], "moe_intermediate_size": 768,
         "num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": false,
         "router_aux_loss_coef": 0.001),
     .attention = {ATTENTION_BIAS, .qk_norm = QK_NORM_EACH_HEAD,
                   .window = WINDOW_ALL_LAYERS, .window_key = "use_sliding_window"},
     .moe = {"num_experts", "moe_intermediate_size", DENSE_LAYERS_LISTED,
             .normalizes_gates = IF("norm_topk_prob")}},

    {"olmoe", "OlmoeForCausalLM", .defaults = JSON(
         "vocab_size": 50304, "hidden_size": 2048, "intermediate_size": 2048,
         "num_hidden_layers": 16, "num_attention_heads": 16, "max_position_embeddings": 4096,
         "rms_norm_eps": 1e-5, "attention_bias": false, "clip_qkv": null, "num_experts": 64,
         "num_experts_per_tok": 8, "norm_topk_prob": false, "router_aux_loss_coef": 0.01,
         "pad_token_id": 1, "eos_token_id": 50279),
     .attention = {ATTENTION_BIAS, .qk_norm = QK_NORM_ALL_HEADS, .clips_qkv = true,
                   .heads_divide_width = true},
     .moe = {"num_experts", "intermediate_size", .normalizes_gates = IF("norm_topk_prob")}},

    {"granitemoe", "GraniteMoeForCausalLM", .defaults = JSON(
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
                "block_sparse_moe.experts.down_proj"}}},

    {"glm4_moe", "Glm4MoeForCausalLM", .defaults = JSON(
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
     .mtp_marker = "eh_proj.weight"},

    {"llama", "LlamaForCausalLM", .defaults = JSON(
         "intermediate_size": 11008, "max_position_embeddings": 2048, "attention_bias": false,
         "mlp_bias": false, "bos_token_id": 1, "eos_token_id": 2),
     .attention = {ATTENTION_BIAS, .heads_divide_width = true},
     .mlp_bias = IF("mlp_bias"),
     .upcycles_to = "mixtral"},

    {"mistral", "MistralForCausalLM", .defaults = JSON(
         "intermediate_size": 14336, "num_key_value_heads": 8, "sliding_window": 4096,
         "max_position_embeddings": 131072, "bos_token_id": 1, "eos_token_id": 2),
     .attention = {.window = WINDOW_ALL_LAYERS},
     .upcycles_to = "mixtral"},

    {"qwen2", "Qwen2ForCausalLM", .defaults = JSON(
         "vocab_size": 151936, "intermediate_size": 22016, "num_key_value_heads": 32,
         "max_position_embeddings": 32768, "use_sliding_window": false, "sliding_window": 4096,
         "max_window_layers": 28, "layer_types": null),
     .attention = {.qkv_bias = ALWAYS,
                   .window = WINDOW_LAYERS_FROM_MAX, .window_key = "use_sliding_window"},
     .upcycles_to = "qwen2_moe"},

    {"qwen3", "Qwen3ForCausalLM", .defaults = JSON(
         "vocab_size": 151936, "intermediate_size": 22016, "num_key_value_heads": 32,
         "head_dim": 128, "max_position_embeddings": 32768, "attention_bias": false,
         "use_sliding_window": false, "sliding_window": 4096, "max_window_layers": 28,
         "layer_types": null),
     .attention = {ATTENTION_BIAS, .qk_norm = QK_NORM_EACH_HEAD,
                   .window = WINDOW_LAYERS_FROM_MAX, .window_key = "use_sliding_window"},
     .upcycles_to = "qwen3_moe"},

    {"granite", "GraniteForCausalLM", .defaults = JSON(
         "intermediate_size": 11008, "max_position_embeddings": 2048, "attention_bias": false,
         "mlp_bias": false, "embedding_multiplier": 1.0, "attention_multiplier": 1.0,
         "residual_multiplier": 1.0, "logits_scaling": 1.0, "bos_token_id": 1, "eos_token_id": 2),
     .attention = {ATTENTION_BIAS},
     .mlp_bias = IF("mlp_bias"),
     .multipliers = true,
     .upcycles_to = "granitemoe"},
};
/* clang-format on */

/* The names are those in the state dict of moiety.torch.Stack. */
const family classifier_family = {.model_type = "moiety_stack",
                                  .task = TASK_IMAGE_CLASSIFIER,
                                  .moe = {"number_of_experts", .saves_stacked = true},
                                  .block_prefix = "layers.#.",
                                  .names = {{"input_layernorm.", "attention_norm."},
                                            {"self_attn.qkv_proj.", "attention.qkv."},
                                            {"self_attn.o_proj.", "attention.out."},
                                            {"post_attention_layernorm.", "mlp_norm."},
                                            {"final_layernorm.", "final_norm."},
                                            {"mlp.up_proj.", "mlp.up."},
                                            {"mlp.down_proj.", "mlp.down."}}};

const family *family_at(size_t index)
{
    return index < COUNT_OF(families) ? &families[index] : NULL;
}

const family *family_named(const char *model_type)
{
    for (const family *f = families; model_type && f < families + COUNT_OF(families); f++) {
        if (strcmp(model_type, f->model_type) == 0) return f;
    }
    return NULL;
}
