/* parallel.pack_weights: room for the packed copies of a rank's frozen matrices, with which a CPU's
 * bf16 GEMMs need not pack those in every pass. Quantized matrices and those that ZeRO-3 shards get
 * none, since both are meant to save memory. */
#pragma once

#include "model/local_model.h"
#include "parallel/shard_plan.h"

/* A zeroed struct has no copies. */
typedef struct {
    device_buffer memory;
    packed_matrix *matrices; /* one for each entry of the parameter table */
} packed_weights;

/* Returns 0 unless the mode is bf16 on a CPU. */
size_t packed_weights_bytes(const shard_plan *p, int zero_stage, compute_mode mode);

/* Allocates the room, and points the model's weights at it. Call packed_weights_free even after a
 * failure. */
moiety_status packed_weights_init(packed_weights *w, device *dev, local_model *model,
                                  const shard_plan *p, int zero_stage, moiety_error *err);
void packed_weights_free(packed_weights *w);
