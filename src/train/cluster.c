/* Placing a mesh on the nodes of a planned job. */
#include "train/cluster.h"

#include "base/error.h"

#include <math.h>
#include <stdlib.h>

/* GPUs are assumed to have NVLink and four links of 200 Gbit/s for each node. CPUs are assumed to
 * share one machine, or else to have a link of 25 Gbit/s for each node. */
static const cluster gpu_defaults = {.ranks_per_node = 8, .intra_node = 300e9, .inter_node = 100e9};
static const cluster cpu_defaults = {
    .ranks_per_node = MAX_RANKS, .intra_node = 10e9, .inter_node = 25e9 / 8};

static moiety_status take_bandwidth(double *bandwidth, double given, const char *name,
                                    moiety_error *err)
{
    if (given != 0 && !(given >= 1 && isfinite(given)))
        return REFUSE(err, "the %s bandwidth is %g; give at least 1 byte per second", name, given);
    if (given != 0) *bandwidth = given;
    return MOIETY_OK;
}

moiety_status cluster_init(cluster *c, const moiety_plan_options *options, bool gpu,
                           moiety_error *err)
{
    if (options->ranks_per_node < 0)
        return REFUSE(err, "a node has %d ranks; give a positive number, or 0 for the default",
                      options->ranks_per_node);
    *c = gpu ? gpu_defaults : cpu_defaults;
    c->ranks = (int)max_i64(options->ranks, 1);
    if (options->ranks_per_node) c->ranks_per_node = options->ranks_per_node;
    c->ranks_per_node = (int)min_i64(c->ranks_per_node, c->ranks);
    const moiety_status status =
        take_bandwidth(&c->intra_node, options->intra_node_bandwidth, "intra-node", err);
    return status
               ? status
               : take_bandwidth(&c->inter_node, options->inter_node_bandwidth, "inter-node", err);
}

static int next_in_ring(group g, int rank)
{
    return rank == group_rank(g, g.size - 1) ? g.first : rank + g.stride;
}

/* Returns the fraction of a member's peers that are outside its node, whose ranks are `node`. */
static double remote_fraction(group g, range node)
{
    const int64_t before = ceil_div(max_i64(node.begin - g.first, 0), g.stride),
                  after = g.size - min_i64(ceil_div(range_end(node) - g.first, g.stride), g.size);
    return before + after ? (double)(before + after) / (g.size - 1) : 0;
}

/* Adds the part of a rank's bytes on each route that leaves its node, whose ranks are `node`. */
static void add_leaving(double leaving[ROUTES], const mesh *m, range node)
{
    const int stage = mesh_stage(m), last = m->pp - 1;
    const group ep = mesh_ep_group(m), dense = mesh_dense_dp_group(m, stage),
                experts = mesh_expert_dp_group(m, stage, m->rank - ep.first);
    const int peers[ROUTES] = {
        [DENSE_RING] = next_in_ring(dense, m->rank),
        [EXPERT_RING] = next_in_ring(experts, m->rank),
        [EP_RING] = next_in_ring(ep, m->rank),
        [EP_PEERS] = m->rank,
        [DENSE_PEERS] = m->rank,
        [EXPERT_PEERS] = m->rank,
        [NEXT_STAGE] = mesh_rank_at_stage(m, stage < last ? stage + 1 : stage),
        [PREVIOUS_STAGE] = mesh_rank_at_stage(m, stage > 0 ? stage - 1 : stage),
        [TIED_STAGE] = mesh_rank_at_stage(m, stage == 0 || stage == last ? last - stage : stage)};
    for (route via = 0; via < ROUTES; via++)
        leaving[via] += peers[via] < node.begin || peers[via] >= range_end(node);
    leaving[EP_PEERS] += remote_fraction(ep, node);
    leaving[DENSE_PEERS] += remote_fraction(dense, node);
    leaving[EXPERT_PEERS] += remote_fraction(experts, node);
}

/* Appends the parts of a node, and raises each route's time to that of the node's links. */
static void place_node(mesh_placement *p, const cluster *c, mesh m, int node)
{
    const int first = node * c->ranks_per_node;
    const range ranks = {first, min_i64(c->ranks_per_node, c->ranks - first)};
    const int64_t first_part = p->part_count;
    for (m.rank = first; m.rank < range_end(ranks); m.rank++) {
        if (m.rank == first || mesh_dense_dp_rank(&m) == 0)
            p->parts[p->part_count++] = (node_part){
                .node = node, .stage = mesh_stage(&m), .dp_ranks.begin = mesh_dense_dp_rank(&m)};
        p->parts[p->part_count - 1].dp_ranks.count++;
        add_leaving(p->parts[p->part_count - 1].leaving, &m, ranks);
    }
    for (route via = 0; via < ROUTES; via++) {
        double leaving = 0;
        for (int64_t i = first_part; i < p->part_count; i++) leaving += p->parts[i].leaving[via];
        const double staying = 1 - leaving / (double)ranks.count;
        /* Parts of one rank's bytes stay only in an all-to-all. Elsewhere whole ranks' bytes do. */
        const double busiest = via >= EP_PEERS && via <= EXPERT_PEERS ? staying : staying > 0;
        p->seconds_per_byte[via] =
            fmax(p->seconds_per_byte[via], fmax(leaving / c->inter_node, busiest / c->intra_node));
    }
}

moiety_status mesh_placement_init(mesh_placement *p, const cluster *c, mesh m, moiety_error *err)
{
    const int nodes = cluster_nodes(c);
    *p = (mesh_placement){.parts = calloc((size_t)nodes + (size_t)m.pp, sizeof *p->parts)};
    if (!p->parts) return FAIL_MEMORY(err);
    for (int node = 0; node < nodes; node++) place_node(p, c, m, node);
    return MOIETY_OK;
}

void mesh_placement_free(mesh_placement *p)
{
    free(p->parts);
    *p = (mesh_placement){0};
}
