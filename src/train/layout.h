/* A layout: the mesh and the ways of saving memory. Choosing one, and what it needs on a rank. */
#pragma once

#include "train/settings.h"

/* A reversible model always does. */
static inline bool must_recompute(const model_spec *spec)
{
    return stream_cols(spec) > spec->width;
}

typedef struct {
    mesh mesh;
    int zero;
    bool recompute;
} layout;

/* Every rank of a stage needs an expert, and every stage a layer. */
bool mesh_is_possible(const model_spec *spec, int ranks, int64_t ep, int64_t pp);

/* The run's layout on the ranks of `world`, or a refusal that lists the possible ones. With
 * `ep: auto` it is the most ranks that share the experts evenly and divide `neighbours`, the size
 * of the runs of ranks that are on one machine. */
moiety_status layout_choose(layout *out, const moiety_run *run, const model_spec *spec,
                            moiety_comm *world, int neighbours, moiety_error *err);

/* In bytes, for one rank. */
typedef struct {
    double weights, gradients, optimizer;
    double activations; /* when all experts get the same number of rows */
    double routing;     /* how much more when this rank's experts get all they can */
} footprint;

static inline double footprint_state(footprint f)
{
    return f.weights + f.gradients + f.optimizer;
}

/* Plans the memory of the model's rank, and allocates no tensor. Free `r` even after a failure. */
moiety_status layout_prepare(const layout *l, const moiety_run *run, const local_model *model,
                             const shard_plan *plan, runner *r, footprint *needs,
                             moiety_error *err);
