/* The list of a model's tensors. It follows from the description alone, and its order is the order
 * of the tensors in saved files. Each expert's matrices are entries of their own, also in a family
 * that saves them stacked. */
#pragma once

#include "base/text.h"
#include "model/spec.h"

typedef struct {
    tensor_role role;
    int32_t layer, expert; /* -1 where it has none */
    bool frozen;
    int64_t rows, cols; /* a vector is one row */
} param_info;

typedef struct {
    model_spec spec;
    param_info *entries;
    int64_t count;
    /* For each layer, and then for what is in none: the first entry that has each role, or -1. */
    int32_t (*role_at)[ROLE_COUNT];
} param_table;

/* Free it even after a failure. */
moiety_status param_table_init(param_table *c, const model_spec *spec, moiety_error *err);
void param_table_free(param_table *c);

/* Freezes the tensors whose saved names match. Refuses a glob that matches none, and globs that
 * leave nothing to learn. */
moiety_status param_table_freeze(param_table *c, const text_list *globs, moiety_error *err);

/* The index of a tensor, or -1 if there is none. Pass 0 for a layer or an expert that the role does
 * not have. A tied head is the embedding. Roles that follow each other are neighbours, except that
 * each of the experts' roles has all experts in a run, and that gates and ups take turns in one. */
int64_t param_table_index(const param_table *c, tensor_role role, int64_t layer, int64_t expert);

static inline int64_t param_size(const param_info *entry)
{
    return entry->rows * entry->cols;
}

/* Which stage has a tensor that is in no block: the first, or else the last. */
static inline bool is_in_front(tensor_role role)
{
    return role < ROLE_ATTENTION_NORM;
}

static inline bool is_in_block(tensor_role role)
{
    return role >= ROLE_ATTENTION_NORM && role < ROLE_FINAL_NORM;
}

static inline bool is_of_experts(tensor_role role)
{
    return role >= ROLE_EXPERT_GATE && role < ROLE_FINAL_NORM;
}

typedef enum { KIND_MATRIX, KIND_GAIN, KIND_BIAS } entry_kind;
entry_kind kind_of(const param_info *entry);

/* From a gradient. Only such a tensor has gradient sums, moments and an average of its own. */
static inline bool param_is_trainable(const param_info *entry)
{
    return !entry->frozen && entry->role != ROLE_SELECTION_BIAS;
}

/* The first that learns. Nothing before its block needs a backward pass. */
const param_info *first_trainable_param(const param_table *c);

/* The entries that make up the tensor in which this one lies, when the experts are stacked. */
range params_stacked_with(const param_table *c, int64_t index);

/* Likewise, as the family saves them. They are all of one size. */
static inline range params_saved_with(const param_table *c, int64_t index)
{
    return c->spec.family->saves_stacked ? params_stacked_with(c, index) : (range){index, 1};
}

static inline int64_t saved_size(const param_table *c, int64_t index)
{
    return params_saved_with(c, index).count * param_size(&c->entries[index]);
}

typedef struct {
    char text[160];
} tensor_name;

/* Fills one of the family's patterns. */
tensor_name param_name_from(const char *pattern, const param_info *entry);
tensor_name param_saved_name(const param_table *c, int64_t index); /* of the saved tensor */

/* Without building the list. With `active`, only the experts that one token uses count. */
double count_parameters(const model_spec *spec, bool active);
int64_t count_tensors(const model_spec *spec);
