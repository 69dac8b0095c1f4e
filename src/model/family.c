/* The table of model families. */
#include "model/family.h"

#include "base/integer.h"

static const family families[] = {
    {
        .model_type = "mixtral",
        .architecture = "MixtralForCausalLM",
        .names =
            {
                [ROLE_EMBEDDING] = "model.embed_tokens.weight",
                [ROLE_ATTENTION_NORM] = "model.layers.#.input_layernorm.weight",
                [ROLE_QUERY] = "model.layers.#.self_attn.q_proj.weight",
                [ROLE_KEY] = "model.layers.#.self_attn.k_proj.weight",
                [ROLE_VALUE] = "model.layers.#.self_attn.v_proj.weight",
                [ROLE_ATTENTION_OUT] = "model.layers.#.self_attn.o_proj.weight",
                [ROLE_MOE_NORM] = "model.layers.#.post_attention_layernorm.weight",
                [ROLE_ROUTER] = "model.layers.#.block_sparse_moe.gate.weight",
                [ROLE_EXPERT_GATE] = "model.layers.#.block_sparse_moe.experts.#.w1.weight",
                [ROLE_EXPERT_UP] = "model.layers.#.block_sparse_moe.experts.#.w3.weight",
                [ROLE_EXPERT_DOWN] = "model.layers.#.block_sparse_moe.experts.#.w2.weight",
                [ROLE_FINAL_NORM] = "model.norm.weight",
                [ROLE_HEAD] = "lm_head.weight",
            },
        .stacked_names =
            {
                [ROLE_ROUTER] = "model.layers.#.mlp.gate.weight",
                [ROLE_EXPERT_GATE] = "model.layers.#.mlp.experts.gate_up_proj",
                [ROLE_EXPERT_UP] = "model.layers.#.mlp.experts.gate_up_proj",
                [ROLE_EXPERT_DOWN] = "model.layers.#.mlp.experts.down_proj",
            },
        .defaults = "{\"vocab_size\": 32000, \"hidden_size\": 4096, \"intermediate_size\": 14336,"
                    "\"num_hidden_layers\": 32, \"num_attention_heads\": 32,"
                    "\"num_key_value_heads\": 8, \"head_dim\": null, \"sliding_window\": null,"
                    "\"num_local_experts\": 8, \"num_experts_per_tok\": 2,"
                    "\"hidden_act\": \"silu\", \"rms_norm_eps\": 1e-5, \"rope_theta\": 1e6,"
                    "\"max_position_embeddings\": 131072, \"initializer_range\": 0.02,"
                    "\"tie_word_embeddings\": false, \"attention_dropout\": 0.0,"
                    "\"router_jitter_noise\": 0.0, \"router_aux_loss_coef\": 0.001,"
                    "\"pad_token_id\": null, \"bos_token_id\": 1, \"eos_token_id\": 2}",
    },
};

const family *family_at(size_t index)
{
    return index < COUNT_OF(families) ? &families[index] : NULL;
}
