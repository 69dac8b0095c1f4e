/* The layout of the rows that the token dispatcher sends and receives. */
#include "layers/dispatcher.h"

#include <stdlib.h>
#include <string.h>

range local_experts(const mesh *m, int64_t experts)
{
    return range_part(experts, m->ep, group_index(mesh_ep_group(m), m->rank));
}

int64_t max_recv_rows(const mesh *m, int64_t experts, int64_t top_k, int64_t tokens)
{
    return m->ep * tokens * min_i64(top_k, local_experts(m, experts).count);
}

moiety_status dispatcher_init(token_dispatcher *d, const mesh *m, int64_t experts,
                              moiety_error *err)
{
    const bool overlaps = m->ep > 1 && comm_overlaps(m->world, m->tensors);
    *d =
        (token_dispatcher){.ep_group = mesh_ep_group(m),
                           .experts = experts,
                           .local_experts = local_experts(m, experts),
                           .chunks = overlaps ? (int)clamp_i64(experts / m->ep, 1, MAX_CHUNKS) : 1};
    const int64_t local = d->local_experts.count, segments = m->ep * local;
    d->send_spans = calloc((size_t)(experts + local + segments + m->ep), sizeof(row_span));
    d->recv_counts = calloc((size_t)segments + 1, sizeof *d->recv_counts);
    d->senders = calloc((size_t)m->ep, sizeof *d->senders);
    if (!d->send_spans || !d->recv_counts || !d->senders) return FAIL_MEMORY(err);
    d->recv_spans = d->send_spans + experts;
    d->segments = d->recv_spans + local;
    d->token_spans = d->segments + segments;
    return MOIETY_OK;
}

void dispatcher_free(token_dispatcher *d)
{
    free(d->send_spans);
    free(d->recv_counts);
    free(d->senders);
}

#define EXCHANGE_OF_COUNTS "the all-to-all of the experts' counts"

/* Under PyTorch, each rank chooses its precision. If they differ, all ranks of the group fail. */
static void require_one_row_type(moiety_comm *world, const token_dispatcher *d, sender_info own)
{
    for (int peer = 0; peer < d->ep_group.size && !comm_lost(world); peer++) {
        if (d->senders[peer].row_type == own.row_type) continue;
        error_set(&world->cause,
                  "rank %d computes in another precision; call the layer under autocast on all "
                  "ranks or on none, even with an empty input",
                  group_rank(d->ep_group, peer));
        comm_fail(world, EXCHANGE_OF_COUNTS);
    }
}

static void all_to_all_counts(const mesh *m, token_dispatcher *d, const int32_t *counts,
                              sender_info own)
{
    moiety_comm *world = m->world;
    const int ep = d->ep_group.size;
    d->senders[group_index(d->ep_group, m->rank)] = own;
    const size_t bytes = (size_t)d->local_experts.count * sizeof *counts;
    if (ep == 1) {
        memcpy(d->recv_counts, counts, bytes);
        return;
    }
    for (int peer = 0; peer < ep; peer++) {
        const int rank = group_rank(d->ep_group, peer);
        const range peer_experts = range_part(d->experts, ep, peer);
        comm_receive(world, rank, d->recv_counts + peer * d->local_experts.count, bytes);
        comm_send(world, rank, counts + peer_experts.begin,
                  (size_t)peer_experts.count * sizeof *counts);
        if (rank == m->rank) continue;
        comm_receive(world, rank, &d->senders[peer], sizeof own);
        comm_send(world, rank, &own, sizeof own);
    }
    comm_complete(world, EXCHANGE_OF_COUNTS);
    require_one_row_type(world, d, own);
    if (comm_lost(world)) memset(d->recv_counts, 0, (size_t)ep * bytes);
}

/* Returns a chunk's experts, as local expert indices. */
static range chunk_experts(const token_dispatcher *d, int chunk)
{
    return range_part(d->local_experts.count, d->chunks, chunk);
}

/* Each chunk has its own [sources][experts] table, which is what the grouped GEMM takes. */
static row_span *chunk_segments(const token_dispatcher *d, int chunk)
{
    return d->segments + chunk_experts(d, chunk).begin * d->ep_group.size;
}

static void lay_out_received_rows(token_dispatcher *d)
{
    int32_t row = 0;
    for (int chunk = 0; chunk < d->chunks; chunk++) {
        const range experts = chunk_experts(d, chunk);
        row_span *segments = chunk_segments(d, chunk);
        for (int64_t i = 0; i < experts.count; i++) {
            const int64_t expert = experts.begin + i;
            const int32_t begin = row;
            for (int source = 0; source < d->ep_group.size; source++) {
                const int32_t count = d->recv_counts[source * d->local_experts.count + expert];
                segments[source * experts.count + i] = (row_span){row, count};
                row += count;
            }
            d->recv_spans[expert] = (row_span){begin, row - begin};
        }
    }
    d->recv_rows = row;
}

static void lay_out_rows(token_dispatcher *d, const int32_t *counts)
{
    int32_t row = 0;
    for (int64_t e = 0; e < d->experts; row += counts[e++])
        d->send_spans[e] = (row_span){row, counts[e]};
    d->send_rows = row;
    lay_out_received_rows(d);
    d->group_tokens = 0;
    for (int peer = 0; peer < d->ep_group.size; d->group_tokens += d->token_spans[peer++].count)
        d->token_spans[peer].begin = (int32_t)d->group_tokens;
}

void dispatcher_exchange_counts(const context *cx, token_dispatcher *d, const routing *r,
                                const int32_t *counts)
{
    const int64_t tokens = r->gates.rows, top_k = r->gates.cols;
    if (cx->dev) {
        all_to_all_counts(cx->mesh, d, counts,
                          (sender_info){(int32_t)tokens, (int32_t)activation_type(cx->mode)});
        for (int peer = 0; peer < d->ep_group.size; peer++)
            d->token_spans[peer].count = d->senders[peer].tokens;
        lay_out_rows(d, counts);
        return;
    }
    /* A dry run needs only the sizes. */
    d->send_rows = tokens * top_k;
    d->group_tokens = tokens * d->ep_group.size;
    d->recv_rows = cx->assumes_worst_routing
                       ? max_recv_rows(cx->mesh, d->experts, top_k, tokens)
                       : d->send_rows * d->ep_group.size / d->experts * d->local_experts.count;
}

void dispatcher_save_counts(const token_dispatcher *d, int32_t *saved)
{
    const int ep = d->ep_group.size;
    for (int peer = 0; peer < ep; peer++) saved[peer] = d->token_spans[peer].count;
    memcpy(saved + ep, d->recv_counts, (size_t)(ep * d->local_experts.count) * sizeof *saved);
}

void dispatcher_restore_counts(token_dispatcher *d, const int32_t *counts, const int32_t *saved)
{
    const int ep = d->ep_group.size;
    for (int peer = 0; peer < ep; peer++) d->token_spans[peer].count = saved[peer];
    memcpy(d->recv_counts, saved + ep, (size_t)(ep * d->local_experts.count) * sizeof *saved);
    lay_out_rows(d, counts);
}

expert_chunk dispatcher_chunk(const token_dispatcher *d, int chunk)
{
    expert_chunk c = {.experts = chunk_experts(d, chunk),
                      .segments = chunk_segments(d, chunk),
                      .sources = d->ep_group.size};
    c.spans = d->recv_spans + c.experts.begin;
    if (c.experts.count == 0) return c;
    const row_span last = c.spans[c.experts.count - 1];
    c.rows = (range){c.spans->begin, last.begin + last.count - c.spans->begin};
    return c;
}
