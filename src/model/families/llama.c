/* Llama. */
#include "model/families/families.h"

/* clang-format off */
const family llama_family = {
    "llama", "LlamaForCausalLM", .defaults = JSON(
        "intermediate_size": 11008, "max_position_embeddings": 2048, "attention_bias": false,
        "mlp_bias": false, "bos_token_id": 1, "eos_token_id": 2),
    .attention = {ATTENTION_BIAS, .heads_divide_width = true},
    .mlp_bias = IF("mlp_bias"),
    .upcycles_to = "mixtral"};
/* clang-format on */
