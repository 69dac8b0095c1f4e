/* The list of a model's tensors. It follows from the description alone, and its order is the order
 * of the tensors in saved files. */
#pragma once

#include "model/spec.h"

typedef struct {
    tensor_role role;
    int32_t layer, expert; /* -1 where it has none */
    int64_t rows, cols;    /* a vector is one row */
} catalog_entry;

typedef struct {
    model_spec spec;
    catalog_entry *entries;
    int64_t count;
    int64_t block_size; /* entries in each block */
} catalog;

/* Free it even after a failure. */
moiety_status catalog_init(catalog *c, const model_spec *spec, moiety_error *err);
void catalog_free(catalog *c);

/* The index of a tensor. Pass 0 for a layer or an expert that the role does not have. A tied head
 * is the embedding. Query, key and value are neighbours; so are each expert's gate and up, expert
 * after expert, and then all the downs. */
int64_t catalog_index(const catalog *c, tensor_role role, int64_t layer, int64_t expert);

static inline int64_t entry_size(const catalog_entry *entry)
{
    return entry->rows * entry->cols;
}

static inline bool entry_is_gain(const catalog_entry *entry)
{
    return entry->role == ROLE_ATTENTION_NORM || entry->role == ROLE_MOE_NORM ||
           entry->role == ROLE_FINAL_NORM;
}

typedef struct {
    char text[160];
} tensor_name;

/* Fills one of the family's patterns. */
tensor_name entry_name_from(const char *pattern, const catalog_entry *entry);
tensor_name catalog_name(const catalog *c, int64_t index);

/* Without building the list. With `active`, only the experts that one token uses count. */
double count_parameters(const model_spec *spec, bool active);
