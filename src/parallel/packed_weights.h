/* Room for the packed copies of a rank's constant matrices, with which a CPU's bf16 GEMMs need not
 * pack those in every pass. Quantized matrices and those that ZeRO-3 shards get none, since both
 * are meant to save memory. */
#pragma once

#include "model/local_model.h"
#include "parallel/shard_plan.h"

#include <string.h>

/* A zeroed struct has no copies. */
typedef struct {
    device_buffer memory;
    packed_matrix *matrices; /* one for each entry of the parameter table */
} packed_weights;

/* In training, frozen matrices get a copy for each pass. Otherwise all get one for the forward
 * pass. */
typedef struct {
    const shard_plan *plan;
    bool trains;
    int zero_stage;
} packing_scope;

size_t packed_weights_bytes(packing_scope scope);

/* Whether copies are worth their memory by default. They leave most of it for an async save's
 * snapshot, for KV caches and for other programs. */
static inline bool packing_is_affordable(const device *dev, double bytes, double spare)
{
    return 4 * bytes <= spare && strcmp(cpu_matrix_unit(dev), NO_MATRIX_UNIT) != 0;
}

/* Allocates the room, and points the model's weights at it. Call packed_weights_free even after a
 * failure. */
moiety_status packed_weights_init(packed_weights *w, device *dev, local_model *model,
                                  packing_scope scope, moiety_error *err);
void packed_weights_free(packed_weights *w, local_model *model);
