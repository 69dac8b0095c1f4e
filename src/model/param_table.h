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
    /* With LoRA: the adapter's file holds it. It is a factor, or replaces the base's tensor. */
    bool in_adapter;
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
    dtype quantized_type;   /* of the frozen routed experts; DTYPE_F32 if they are not quantized */
    /* The tokens of a training sequence, or 0. Attention's work depends on it, and so does the
     * split of the layers among pipeline stages. */
    int64_t sequence_length;

    /* The adapters' declarations and entries follow those that the layers declared. */
    int64_t base_decl_count, base_count;
    /* The base ties its head to its embedding, and the adapter has trained them apart. */
    bool unties_head;
    /* The names of its modules, which are PEFT's names, are those in its wrapper's class. */
    bool has_wrapped_modules;
} param_table;

/* Every tensor starts out trainable and in fp32. Free the table even after a failure. */
moiety_status param_table_init(param_table *t, const model_spec *spec, moiety_error *err);
void param_table_free(param_table *t);

/* Fills the entries of a declaration that is in the table. */
void param_table_fill_entries(param_table *t, const param_decl *decl);

/* Freezes the tensors whose saved names match. Refuses a glob that matches none, and globs that
 * leave nothing trainable. */
moiety_status param_table_freeze(param_table *t, const text_list *globs, moiety_error *err);

/* Returns the dtype for "none", "q8_0" or "nf4", in which "none" is DTYPE_F32, or refuses. */
moiety_status quantization_named(dtype *type, const char *name, moiety_error *err);
const char *quantization_name(dtype type);

/* Holds the frozen routed experts in a quantized type, unless `type` is DTYPE_F32. Refuses a model
 * that has none. They are saved in fp32, if at all. */
moiety_status param_table_quantize(param_table *t, dtype type, moiety_error *err);

/* Records the type in which a tensor's values are stored. If the tensor is frozen and that
 * type is bf16 or fp16, it is saved in that type. It also stays in that type in memory if the
 * operation that reads it can widen it. A frozen projection in MXFP4 or FP8 stays so in memory, and
 * is saved widened. */
void param_set_stored_type(param_info *p, dtype stored);

/* Returns the mean bytes of an element, which in a quantized type is no whole number. */
static inline double dtype_bytes_each(dtype type)
{
    return (double)dtype_bytes(type, SUMS_BLOCK) / SUMS_BLOCK;
}

static inline dtype narrower_type(dtype a, dtype b)
{
    return dtype_bytes_each(b) < dtype_bytes_each(a) ? b : a;
}

dtype param_table_narrowest_type(const param_table *t);

static inline int64_t param_size(const param_info *p)
{
    return p->rows * p->cols;
}

/* Only a trainable tensor has a gradient, optimizer state and an EMA of its own. */
static inline bool param_is_trainable(const param_info *p)
{
    return !p->frozen && p->decl->group != GROUP_BUFFER;
}

/* Returns the entry of an LM head that is not tied. The embedding is entry 0. */
static inline int64_t untied_head(const param_table *t)
{
    return t->base_count - 1;
}

static inline int64_t head_entry(const param_table *t)
{
    return t->tied_embedding >= 0 ? t->tied_embedding : untied_head(t);
}

static inline bool has_adapters(const param_table *t)
{
    return t->count > t->base_count;
}

/* Returns the entries that share one tensor with this entry when the experts are stacked. */
static inline range params_stacked_with(const param_table *t, int64_t index)
{
    const param_decl *decl = t->entries[index].decl;
    return decl->experts ? decl->tensors : (range){index, 1};
}

/* Returns the entries that the family saves in one tensor with this entry. They have one size. */
static inline range params_saved_with(const param_table *t, int64_t index)
{
    return t->spec.family->moe.saves_stacked && index < t->base_count
               ? params_stacked_with(t, index)
               : (range){index, 1};
}

/* Returns whether the tensor that stacks this entry is [experts, inputs, outputs], in files and in
 * transformers' model. In memory a matrix is always [outputs, inputs]. */
static inline bool param_is_stacked_transposed(const param_table *t, int64_t index)
{
    const param_decl *decl = t->entries[index].decl;
    return t->spec.family->moe.saves_transposed && index < t->base_count && decl->experts &&
           decl->inputs;
}

/* Returns the number of elements in the saved tensor that has this entry. */
static inline int64_t saved_size(const param_table *t, int64_t index)
{
    return params_saved_with(t, index).count * param_size(&t->entries[index]);
}
