/* Estimating a step's traffic and time on the layouts of one mesh. */
#pragma once

#include "train/duration.h"
#include "train/traffic.h"

typedef struct {
    double sent;          /* the bytes of the rank that sends the most */
    double network;       /* the bytes that leave the node from which the most do */
    double network_total; /* the bytes that leave any node */
    double seconds;
    /* Fractions of the step, on the slowest stage. It waits for communication in `waiting`. */
    double bubble, waiting;
} step_cost;

/* What the layouts of a mesh have in common. */
typedef struct {
    const moiety_run *run;
    const param_table *params;
    run_pace pace;
    muon_cost muon; /* The caller may set it to the most that Muon costs any stage. */
    mesh_placement placement;
    stage_sizes *sizes; /* [pp] */
} cost_model;

/* `sharding` may be the plan of any rank of the mesh, and is not kept. Call cost_model_free even
 * after a failure. */
moiety_status cost_model_init(cost_model *model, const moiety_run *run, const shard_plan *sharding,
                              const cluster *c, run_pace pace, moiety_error *err);
void cost_model_free(cost_model *model);

step_cost estimate_step(const cost_model *model, layout l);
