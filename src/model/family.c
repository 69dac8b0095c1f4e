/* The table of model families. */
#include "model/family.h"

#include "base/integer.h"
#include "model/families/families.h"

#include <string.h>

/* clang-format off */
const char family_common_defaults[] = JSON(
    "vocab_size": 32000, "hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32,
    "num_key_value_heads": null, "head_dim": null, "hidden_act": "silu", "rms_norm_eps": 1e-6,
    "rope_theta": 1e4, "initializer_range": 0.02, "tie_word_embeddings": false,
    "attention_dropout": 0.0, "pad_token_id": null, "bos_token_id": null, "eos_token_id": null);
/* clang-format on */

#define ADDRESS(name) &name##_family,
static const family *const families[] = {EACH_FAMILY(ADDRESS) NULL};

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
    return index < COUNT_OF(families) ? families[index] : NULL;
}

const family *family_named(const char *model_type)
{
    for (const family *const *f = families; model_type && *f; f++) {
        if (strcmp(model_type, (*f)->model_type) == 0) return *f;
        if ((*f)->alias && strcmp(model_type, (*f)->alias) == 0) return *f;
    }
    return NULL;
}
