/* Model families: what transformers calls each one and its tensors. A family is a row of data. */
#pragma once

#include <stddef.h>

/* What a tensor is for. Those of one block lie in this order. */
typedef enum {
    ROLE_EMBEDDING,
    ROLE_ATTENTION_NORM,
    ROLE_QUERY,
    ROLE_KEY,
    ROLE_VALUE,
    ROLE_ATTENTION_OUT,
    ROLE_MOE_NORM,
    ROLE_ROUTER,
    ROLE_EXPERT_GATE,
    ROLE_EXPERT_UP,
    ROLE_EXPERT_DOWN,
    ROLE_FINAL_NORM,
    ROLE_HEAD,
    ROLE_COUNT,
} tensor_role;

typedef struct {
    const char *model_type, *architecture;
    /* In a name, the first # stands for the layer and the second for the expert. */
    const char *names[ROLE_COUNT];
    /* Where they differ, the names in a transformers 5 state_dict, which stacks the experts. */
    const char *stacked_names[ROLE_COUNT];
    /* JSON: every key of the family's config, with the value that transformers assumes. */
    const char *defaults;
} family;

/* NULL past the last. */
const family *family_at(size_t index);
