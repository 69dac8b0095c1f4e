/* The parameter table: every tensor that a model's layers declare. It follows from the model's
 * description alone. Each expert's matrices are entries of their own, also in a family that saves
 * them stacked. */
#pragma once

#include "base/text.h"
#include "model/modules.h"

typedef struct {
    const param_decl *decl;
    int32_t part;       /* among the declaration's */
    int32_t expert;     /* -1 outside routed experts */
    int64_t rows, cols; /* a vector is one row */
    bool frozen;
    /* Its type in memory and in a checkpoint. Both are fp32 unless it is frozen. */
    dtype type, saved_type;
} param_info;

typedef struct {
    model_spec spec;
    param_decl *decls;
    int64_t decl_count;
    param_info *entries;
    int64_t count;
    int64_t tied_embedding; /* the entry that is also the head's matrix, or -1 */
} param_table;

/* Every tensor starts out trainable and in fp32. Free the table even after a failure. */
moiety_status param_table_init(param_table *t, const model_spec *spec, moiety_error *err);
void param_table_free(param_table *t);

/* Freezes the tensors whose saved names match. Refuses a glob that matches none, and globs that
 * leave nothing trainable. */
moiety_status param_table_freeze(param_table *t, const text_list *globs, moiety_error *err);

/* Records the type in which a tensor's values are stored. If the tensor is frozen and that
 * type is bf16 or fp16, it is saved in that type. It also stays in that type in memory if the
 * operation that reads it can widen it. */
void param_set_stored_type(param_info *p, dtype stored);

static inline int64_t param_size(const param_info *p)
{
    return p->rows * p->cols;
}

/* Only a trainable tensor has a gradient, optimizer state and an EMA of its own. */
static inline bool param_is_trainable(const param_info *p)
{
    return !p->frozen && p->decl->group != GROUP_BUFFER;
}

/* Returns NULL if no parameter is trainable. */
const param_info *first_trainable_param(const param_table *t);

/* Returns the entries that share one tensor with this entry when the experts are stacked. */
static inline range params_stacked_with(const param_table *t, int64_t index)
{
    const param_decl *decl = t->entries[index].decl;
    return decl->experts ? decl->tensors : (range){index, 1};
}

/* Returns the entries that the family saves in one tensor with this entry. They have one size. */
static inline range params_saved_with(const param_table *t, int64_t index)
{
    return t->spec.family->moe.saves_stacked ? params_stacked_with(t, index) : (range){index, 1};
}

/* Returns the number of elements in the saved tensor that has this entry. */
static inline int64_t saved_size(const param_table *t, int64_t index)
{
    return params_saved_with(t, index).count * param_size(&t->entries[index]);
}
