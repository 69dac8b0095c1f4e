/* One float for each element of a model's tensors: its weights, or one moment of its optimizer. */
#pragma once

#include "model/catalog.h"

/* Elements `begin` to `begin + count` of one tensor, on the device. */
typedef struct {
    float *data;
    int64_t begin, count;
} slice;

/* All zero is none. */
typedef struct {
    device_block block;
    slice *slices; /* one for each entry of the catalog */
} store;

/* Elements that a tensor takes up: whole blocks, which also aligns each tensor. */
int64_t padded_size(const catalog_entry *entry);
int64_t store_size(const catalog *c);

/* Zeros. Free it even after a failure. */
moiety_status store_allocate(store *s, device *dev, const catalog *c, moiety_error *err);
void store_free(store *s);

/* A random start as transformers makes it: normal matrices and gains of one. Each element depends
 * on the seed, the tensor's name and its own index, and on nothing else. */
void store_randomise(const store *s, const catalog *c, uint64_t seed);
