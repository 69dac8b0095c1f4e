/* Muon, as torch.optim.Muon computes it with adjust_lr_fn="match_rms_adamw".
 *
 * A rank updates the momentum and the weights of its own shards, so the ZeRO stage must be at least
 * 1. In between, one rank orthogonalizes each tensor whole: see muon_schedule.h. */
#pragma once

#include "optim/muon_schedule.h"
#include "parallel/zero.h"

/* A rank's two data-parallel groups. */
enum { MUON_DENSE, MUON_EXPERTS, MUON_GROUPS };

/* A zeroed struct is safe to free. */
typedef struct {
    const zero_state *zero;
    bool gpu;
    muon_schedule schedules[MUON_GROUPS];
    device_buffer scratch;
    /* For each member of a group: its part of a round's two buffers, and two positions in its part
     * of the owned tensors. */
    range *held_parts, *owned_parts;
    int64_t *next_input, *next_output;
} muon;

/* Call muon_free even after a failure. */
moiety_status muon_init(muon *m, const zero_state *z, bool gpu, moiety_error *err);
void muon_free(muon *m);

/* What a step costs the rank of a pipeline stage on which it costs the most. */
typedef struct {
    double scratch_bytes, multiply_adds;
    double sent_bytes[MUON_GROUPS];
} muon_cost;

moiety_status muon_plan(muon_cost *cost, const shard_plan *p, bool gpu, moiety_error *err);

typedef struct {
    double lr, momentum, weight_decay;
    double grad_scale; /* the factor on every gradient, which does the clipping */
} muon_rule;

/* Collective: updates this rank's shards of the tensors that take Muon, and zeroes their
 * gradients. */
void muon_update(const muon *m, const flat_buffer *momentum, const muon_rule *rule);
