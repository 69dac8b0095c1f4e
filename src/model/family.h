/* Model families: what transformers calls each one and its tensors. A family is a row of data. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* What a tensor is for. Those that a model has lie in this order, block after block.
 *
 * The order has meaning. What comes before ROLE_ATTENTION_NORM is in front of the blocks, and what
 * comes from ROLE_FINAL_NORM on is behind them. The block's roles from ROLE_EXPERT_GATE on are each
 * expert's. Weights that one product stacks are neighbours: query, key and value, their biases,
 * their two norms, and each gate with its up. Routed SwiGLU experts have no biases, and so no role
 * for the up's. */
typedef enum {
    ROLE_EMBEDDING, /* of tokens, or of an image's patches */
    ROLE_EMBEDDING_BIAS,
    ROLE_CLASS_TOKEN,
    ROLE_POSITIONS,

    ROLE_ATTENTION_NORM,
    ROLE_ATTENTION_NORM_BIAS,
    ROLE_QUERY,
    ROLE_KEY,
    ROLE_VALUE,
    ROLE_QUERY_BIAS,
    ROLE_KEY_BIAS,
    ROLE_VALUE_BIAS,
    ROLE_QUERY_NORM,
    ROLE_KEY_NORM,
    ROLE_ATTENTION_OUT,
    ROLE_ATTENTION_OUT_BIAS,
    ROLE_MLP_NORM,
    ROLE_MLP_NORM_BIAS,
    ROLE_CLOSING_NORM,
    ROLE_CLOSING_NORM_BIAS,
    /* A "gate" is what goes through the activation, and only SwiGLU has an "up" beside it.
     * A dense block has these, */
    ROLE_MLP_GATE,
    ROLE_MLP_UP,
    ROLE_MLP_DOWN,
    ROLE_MLP_GATE_BIAS,
    ROLE_MLP_UP_BIAS,
    ROLE_MLP_DOWN_BIAS,
    /* and a routed one these. */
    ROLE_SHARED_GATE,
    ROLE_SHARED_UP,
    ROLE_SHARED_DOWN,
    ROLE_SHARED_ROUTER,
    ROLE_ROUTER,
    ROLE_SELECTION_BIAS,
    ROLE_EXPERT_GATE,
    ROLE_EXPERT_UP,
    ROLE_EXPERT_DOWN,
    ROLE_EXPERT_GATE_BIAS,
    ROLE_EXPERT_DOWN_BIAS,

    ROLE_FINAL_NORM,
    ROLE_FINAL_NORM_BIAS,
    ROLE_HEAD,
    ROLE_HEAD_BIAS,
    ROLE_COUNT,
} tensor_role;

typedef enum { QK_NORM_NONE, QK_NORM_EACH_HEAD, QK_NORM_ALL_HEADS } qk_norm_kind;

/* Most of a family's mathematics follows from which keys its config has. */
typedef struct {
    const char *model_type, *architecture;
    /* JSON: the keys of its config beyond those of every family, and any that differ from those,
     * with the values that transformers assumes. */
    const char *defaults;
    const char *count_key; /* that has the number of experts; NULL for a dense family */

    qk_norm_kind qk_norm; /* unless use_qk_norm turns it off */
    bool plain_out;       /* attention_bias does not reach the attention's last product */
    bool sigmoid;         /* scores */
    bool selection_bias;
    bool even_heads;    /* transformers wants hidden_size to be a multiple of the heads */
    bool saves_stacked; /* its own names hold all of a layer's experts */
    /* A tensor that marks a layer after the last as one for drafting tokens, which is not used. */
    const char *draft_mark;

    /* Where they are not the usual ones. */
    const char *names[ROLE_COUNT], *stacked_names[ROLE_COUNT];
} family;

/* NULL past the last, or for an unknown type. */
const family *family_at(size_t index);
const family *family_named(const char *model_type);

/* Classifiers of images, which transformers does not know. It is not among the others. */
extern const family classifier_family;

/* In a name, the first # stands for the layer and the second for the expert. The first function
 * gives the saved name. The second gives that in a transformers 5 state_dict, which stacks the
 * experts, or NULL where it is the same. */
const char *role_name(const family *f, tensor_role role);
const char *role_stacked_name(const family *f, tensor_role role);

/* JSON: the keys that every family has. */
extern const char family_common_defaults[];
