/* Choosing a run's parallel layout, and computing the memory that the layout needs on one rank.
 * A layout is a mesh, a ZeRO stage, and whether activations are recomputed. */
#pragma once

#include "model/stage_split.h"
#include "train/settings.h"

/* Returns whether the model has reversible blocks, which always recompute their activations. */
static inline bool must_recompute(const model_spec *spec)
{
    return stream_cols(spec) > spec->width;
}

typedef struct {
    mesh mesh;
    int zero;
    bool recompute;
} layout;

/* Returns whether ep * pp divides `ranks`, and leaves every expert-parallel rank an expert and
 * every pipeline stage a layer. */
bool mesh_is_possible(const model_spec *spec, int ranks, int64_t ep, int64_t pp);

/* Chooses the run's layout on the ranks of `world`, or refuses with a list of the possible meshes.
 * Aligned blocks of `host_block` consecutive ranks are on one machine. `ep: auto` picks the largest
 * size that divides both `host_block` and the number of experts. */
moiety_status layout_choose(layout *out, const moiety_run *run, const model_spec *spec,
                            moiety_comm *world, int host_block, moiety_error *err);

/* The memory that one rank needs, in bytes. */
typedef struct {
    double weights, gradients, optimizer;
    double activations; /* when routing is balanced */
    double imbalance;   /* the extra activations when this rank's experts get all possible tokens */
} rank_memory;

/* Returns the bytes of what ZeRO calls the model state: all but the activations. */
static inline double model_state_bytes(rank_memory memory)
{
    return memory.weights + memory.gradients + memory.optimizer;
}

/* Returns the memory of a process apart from its tensors: its code, its file buffers and thread
 * stacks, and MPI's buffers. */
static inline double program_bytes(const mesh *m)
{
    return mesh_dense_dp_size(m) * m->pp > 1 ? 24e6 : 8e6;
}

/* Returns false for a stage that needs no more memory or time than the stage before it: both are in
 * the middle of the pipeline, and the earlier one has at least as many dense layers, MoE layers and
 * micro-batches in flight. The first ranks of the other stages bound all ranks, since a stage's
 * first rank has the most experts, the largest shards and the most micro-batches. */
bool is_bounding_stage(const model_spec *spec, const stage_split *split, int stage);

/* Plans the runner for `model`'s rank and fills in `memory`, without allocating any tensor. Free
 * `r` even after a failure. */
moiety_status layout_plan_memory(const layout *l, const moiety_run *run, const local_model *model,
                                 const shard_plan *plan, runner *r, rank_memory *memory,
                                 moiety_error *err);
