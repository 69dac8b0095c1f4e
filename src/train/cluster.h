/* The nodes of a planned job, and which of a mesh's messages leave their node. Consecutive ranks
 * share a node, as launchers place them by default. */
#pragma once

#include "base/range.h"
#include "comm/mesh.h"

/* Bandwidths are bytes per second in each direction. */
typedef struct {
    int ranks, ranks_per_node;
    double intra_node; /* of each rank, to the other ranks of its node */
    double inter_node; /* of each node, to the other nodes */
} cluster;

/* Takes the options' values, or the defaults for the kind of device. Refuses bad values. */
moiety_status cluster_init(cluster *c, const moiety_plan_options *options, bool gpu,
                           moiety_error *err);

static inline int cluster_nodes(const cluster *c)
{
    return (int)ceil_div(c->ranks, c->ranks_per_node);
}

/* To whom a rank sends. In a ring that is the next member of the group. */
typedef enum {
    DENSE_RING,
    EXPERT_RING,
    EP_RING,
    EP_PEERS,     /* all other ranks of the expert-parallel group, in equal parts */
    DENSE_PEERS,  /* the same in the data-parallel group of the dense weights */
    EXPERT_PEERS, /* and in that of the experts */
    NEXT_STAGE,
    PREVIOUS_STAGE,
    TIED_STAGE, /* from the first pipeline stage to the last, and back */
    ROUTES
} route;

/* The ranks of one pipeline stage on one node. */
typedef struct {
    int node, stage;
    range dp_ranks;
    double leaving[ROUTES]; /* the bytes that leave the node if each of these ranks sends one */
} node_part;

typedef struct {
    node_part *parts; /* in the order of their ranks */
    int64_t part_count;
    /* The time in which all ranks send one byte each, which the slowest link decides. */
    double seconds_per_byte[ROUTES];
} mesh_placement;

/* Call mesh_placement_free even after a failure. */
moiety_status mesh_placement_init(mesh_placement *p, const cluster *c, mesh m, moiety_error *err);
void mesh_placement_free(mesh_placement *p);
