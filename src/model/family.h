/* Model families. A family is a row of data: which parts its blocks have, which config keys size
 * and switch them, and what transformers calls its tensors. */
#pragma once

#include "model/block_spec.h"

typedef enum { TASK_LANGUAGE_MODEL, TASK_IMAGE_CLASSIFIER, TASK_COUNT } task_kind;

/* A part that a family never has (zeroed), always has, or has if a key of its config is true. */
typedef struct {
    bool always;
    const char *key;
} part_switch;

/* Which layers have sliding-window attention, of width `sliding_window`, or linear attention. All
 * other layers have full attention. */
typedef enum {
    FULL_ALL,
    SLIDING_ALL, /* if there is a window */
    /* The following patterns apply only if the config has no `layer_types` list. */
    SLIDING_EVEN_BELOW_MAX,  /* layers 0, 2, 4 and so on below `max_window_layers` */
    SLIDING_FROM_MAX,        /* the layers from `max_window_layers` on */
    SLIDING_EVEN,            /* layers 0, 2, 4 and so on */
    SLIDING_FIVE_OF_SIX,     /* the last layer has full attention, even if the list differs */
    LINEAR_BETWEEN_INTERVAL, /* all but the last of every `full_attention_interval` layers */
} layer_pattern;

typedef struct {
    layer_pattern pattern;
    const char *window_key;   /* a flag that can turn the window off, or NULL */
    mixer_kind mixer;         /* of the full and sliding layers */
    mixer_kind linear_mixer;  /* of the linear layers */
    bool grouped_by_key_head; /* a delta-net's projections; see delta_shape */
} layer_type_parts;

typedef struct {
    part_switch qkv_bias, out_bias;
    qk_norm_kind qk_norm;
    const char *qk_norm_key;    /* a flag that can turn the norm off, or NULL */
    bool partial_rope;          /* `partial_rotary_factor` may be below 1 */
    const char *rope_width_key; /* gives that fraction as a number of dimensions, or is NULL */
    bool mrope; /* the RoPE settings may divide a head among an image's axes; text is unaffected */
    bool clips_qkv;          /* if `clip_qkv` is set, which moiety refuses */
    bool heads_divide_width; /* transformers requires that, even with a head_dim */
    bool heads_fill_width;   /* transformers requires that heads * head_dim is the width */
    bool sinks, output_gate; /* see attention_spec */
    bool unscaled;           /* the scores are not divided by sqrt(head_dim) */
    bool normalizes_values;
    /* Full and sliding layers differ in their RoPE settings, head size and KV heads, and in whether
     * `attention_k_eq_v` applies. */
    bool by_layer_type;
    part_switch interleaves_rope; /* of latent attention */
} attention_parts;

/* Which layers of an MoE family have a dense MLP. */
typedef enum {
    DENSE_LAYERS_NONE,
    DENSE_LAYERS_FIRST,       /* the first `first_k_dense_replace` */
    DENSE_LAYERS_LISTED,      /* by `mlp_only_layers` and `decoder_sparse_step`; that may be all */
    DENSE_LAYERS_ALL_OR_NONE, /* all, unless `enable_moe_block` is true */
    DENSE_LAYERS_TYPED,       /* by `mlp_layer_types`; without that, the first layer */
} dense_layer_rule;

typedef enum {
    SHARED_EXPERT_NONE,
    SHARED_EXPERT_GATED,    /* of `shared_expert_intermediate_size`, with a sigmoid gate */
    SHARED_EXPERT_COUNTED,  /* as wide as `n_shared_experts` routed experts, with no gate */
    SHARED_EXPERT_PARALLEL, /* of `intermediate_size`, with the norms of layers/parallel_ffn.h */
} shared_expert_kind;

/* A dense family leaves this struct zeroed. */
typedef struct {
    const char *count_key;  /* of the number of experts */
    const char *hidden_key; /* of an expert's intermediate size */
    dense_layer_rule dense_layers;
    shared_expert_kind shared_expert;
    part_switch normalizes_gates;
    /* DeepSeek-V3's router: sigmoid scores, a selection bias, `n_group`, `topk_group` and
     * `routed_scaling_factor`. */
    bool deepseek_router;
    /* DeepSeek-V2's router: softmax scores times `routed_scaling_factor`. Its `topk_method` can
     * limit the choice to the groups that have the best experts. */
    bool scaled_softmax_router;
    const char *top_k_key; /* NULL: `num_experts_per_tok` */
    bool sigmoid_router;   /* sigmoid scores and a selection bias, without groups or a scale */
    bool biases;           /* in the router's and the experts' projections */
    bool expert_scales;    /* see router_spec */
    bool jitter;           /* `router_jitter_noise` */
    bool saves_stacked;    /* one saved tensor holds a projection of all of a layer's experts */
    /* With `saves_stacked`: that tensor is [experts, inputs, outputs]. */
    bool saves_transposed;
    /* A `router_aux_loss_coef` of published configs that is too large to be a default, or 0. */
    double excessive_aux_coef;
    /* Without `saves_stacked`: PEFT still reads adapters of the experts only in its fused form. */
    bool fuses_adapters;
} moe_parts;

/* Within a block, replaces the start of a name that the layers declare. # stands for the
 * expert's index. */
typedef struct {
    const char *declared, *saved;
    const char *in_state_dict; /* in a loaded model of transformers 5; NULL: as it is saved */
} name_rule;

enum { MAX_NAME_RULES = 8 };

typedef struct {
    const char *model_type, *architecture;
    task_kind task;
    /* JSON: transformers' defaults for the keys that family_common_defaults lacks or differs on. */
    const char *defaults;

    layer_type_parts layer_types;
    attention_parts attention;
    moe_parts moe;
    part_switch mlp_bias;
    activation activation;      /* of all MLPs and experts */
    const char *activation_key; /* NULL: `hidden_act` */
    norm_kind norm;             /* of the blocks, the QK norms and the head */
    norm_place norm_place;
    bool layer_scalar;      /* see block_spec */
    bool scales_embeddings; /* by the square root of the width */
    bool caps_logits;       /* by `final_logit_softcapping` */
    /* Keys that turn on parts which moiety lacks, so they must be 0. The list ends with NULL. */
    const char *unsupported_sizes[3];
    bool multipliers; /* Granite's, of the embeddings, attention scores, branches and logits */

    const char *block_prefix; /* # is the layer's number; NULL: "model.layers.#." */
    name_rule names[MAX_NAME_RULES];
    /* A tensor that marks a layer after the last as a multi-token prediction layer. Such a layer
     * is not loaded. */
    const char *mtp_marker;
    /* Tensors whose names start with one of these, separated by spaces, are not loaded either, but
     * are copied into every checkpoint. */
    const char *carried_prefixes;
    /* Another model_type, which published models have and transformers lacks; or NULL. */
    const char *alias;
    const char *upcycles_to; /* of a dense family: the model_type of its MoE sibling */
} family;

/* Returns NULL past the last language model family. */
const family *family_at(size_t index);

/* Returns NULL if no language model family has that type. */
const family *family_named(const char *model_type);

/* Image classifiers made of xFormers' encoders. transformers does not know them. */
extern const family classifier_family;

/* JSON: the config keys that every language model family has, with transformers' usual defaults. */
extern const char family_common_defaults[];

/* Whether its config's `layer_types` can give each layer its own kind of attention. */
static inline bool family_has_layer_types(const family *f)
{
    return f->layer_types.pattern > SLIDING_ALL;
}

static inline bool family_has_experts(const family *f)
{
    return f->moe.count_key;
}
