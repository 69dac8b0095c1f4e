/* Muon's orthogonalization: which tensors it takes, and five Newton-Schulz steps on a batch of
 * them. A tensor's result depends neither on the rank that computes it nor on the batch. */
#pragma once

#include "base/arena.h"
#include "compute/device.h"
#include "model/param_table.h"

/* Returns whether Muon updates a tensor: a trainable projection of attention, an MLP or an expert,
 * or a factor of its adapter. */
bool takes_muon(const param_table *t, int64_t index);

/* Tensors of equal shapes can share a batch. */
typedef struct {
    int64_t rows, cols;
    fused_rows fused; /* It has one part if the tensor is a single projection. */
} muon_shape;

muon_shape muon_shape_of(const param_table *t, int64_t index);

/* Returns the multiply-adds of orthogonalizing one tensor. */
double newton_schulz_work(muon_shape shape);

/* Returns how many tensors of this shape a batch holds at most. */
int newton_schulz_batch_limit(muon_shape shape, bool gpu);

/* Returns the scratch bytes of orthogonalize, for a batch of `count` tensors. */
size_t newton_schulz_scratch_bytes(muon_shape shape, int count);

/* Replaces each projection X of the `count` consecutive tensors at `values`, which is aligned as an
 * arena's allocations are, by `factor` * 0.2 * sqrt(max(rows, columns)) * NewtonSchulz(X). */
void orthogonalize(device *dev, arena scratch, float *values, muon_shape shape, int count,
                   double factor);
