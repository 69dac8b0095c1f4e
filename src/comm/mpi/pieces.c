/* One piece of a collective, as a call of MPI's. A piece of a reduce-scatter or an all-gather has
 * some units of every member's part, and those are packed together. */
#include "comm/mpi/module.h"

#include <string.h>

static size_t part_bytes(const mpi_group *g)
{
    return (size_t)piece_bytes_each(g->base.members.size);
}

size_t packed_bytes(const mpi_group *g)
{
    return part_bytes(g) * (size_t)g->base.members.size;
}

static char *packed_part(const piece *p, int member)
{
    return (char *)p->packed + (size_t)member * bytes_each(p);
}

/* A collective of one piece is packed as it is. */
static bool is_whole(const piece *p)
{
    return p->units.count == p->of->c.count;
}

/* NOLINTBEGIN(clang-analyzer-optin.mpi.MPI-Checker): it takes only MPI_Wait for a wait */

/* Open MPI takes its tree algorithm for any all-reduce that is in place. */
static int start_all_reduce(const mpi_group *g, piece *p)
{
    const bool is_large = bytes_each(p) >= MIN_MEMBER_BYTES;
    const void *from =
        is_large ? memcpy(p->packed, member_part(p, 0), bytes_each(p)) : MPI_IN_PLACE;
    return MPI_Iallreduce(from, member_part(p, 0), (int)p->units.count, summed_type(&p->of->c),
                          MPI_SUM, g->comm, &p->request);
}

static int start_reduce_scatter(const mpi_group *g, piece *p)
{
    for (int i = 0; i < g->base.members.size; i++)
        memcpy(packed_part(p, i), member_part(p, i), bytes_each(p));
    return MPI_Ireduce_scatter_block(p->packed, member_part(p, g->rank), (int)p->units.count,
                                     summed_type(&p->of->c), MPI_SUM, g->comm, &p->request);
}

/* The members' units lie a whole part apart, which the extent of their datatype says. */
static int start_exchange_of_parts(const mpi_group *g, piece *p)
{
    const collective *c = &p->of->c;
    const int bytes = (int)bytes_each(p);
    MPI_Datatype contiguous, spaced;
    MPI_Type_contiguous(bytes, MPI_BYTE, &contiguous);
    MPI_Type_create_resized(contiguous, 0, (MPI_Aint)((size_t)c->count * c->unit), &spaced);
    MPI_Type_commit(&spaced);
    const int code = MPI_Ialltoall(member_part(p, 0), 1, spaced, p->packed, bytes, MPI_BYTE,
                                   g->comm, &p->request);
    MPI_Type_free(&spaced);
    MPI_Type_free(&contiguous);
    return code;
}

/* It receives into packed memory, because MPICH mishandles extents above 2^31 bytes. */
static int start_all_gather(const mpi_group *g, piece *p)
{
    const collective *c = &p->of->c;
    const char *own = (const char *)c->send + p->units.begin;
    const bool in_place = is_whole(p) && own == member_part(p, g->rank);
    const int bytes = (int)bytes_each(p);
    return MPI_Iallgather(in_place ? MPI_IN_PLACE : own, bytes, MPI_BYTE,
                          is_whole(p) ? c->data : p->packed, bytes, MPI_BYTE, g->comm, &p->request);
}

static bool are_all_zero(const int *counts, ptrdiff_t n)
{
    while (n > 0 && counts[n - 1] == 0) n--;
    return n == 0;
}

/* An empty buffer may have the address of the other one, which Open MPI takes for MPI_IN_PLACE. So
 * it gets an address of its own. */
int start_all_to_all(MPI_Comm comm, const collective *c, int *layout, MPI_Request *request)
{
    int members;
    MPI_Comm_size(comm, &members);
    const ptrdiff_t n = members;
    int *sent = layout, *received = layout + 2 * n;
    const void *from = are_all_zero(sent, n) ? sent : c->send;
    void *to = are_all_zero(received, n) ? received : c->data;
    MPI_Datatype unit;
    MPI_Type_contiguous((int)c->unit, MPI_BYTE, &unit);
    MPI_Type_commit(&unit);
    const int code =
        MPI_Ialltoallv(from, sent, sent + n, unit, to, received, received + n, unit, comm, request);
    MPI_Type_free(&unit);
    return code;
}

/* A bucket of weights or gradients fills the window whatever its size is. Otherwise one direction
 * of a link can wait for a handshake that is queued behind the other direction's whole bucket. */
static int64_t most_units(const mpi_group *g, const collective *c)
{
    const size_t bytes = c->kind == ALL_REDUCE    ? packed_bytes(g)
                         : takes_two_levels(g, c) ? part_bytes(g) / 2
                                                  : part_bytes(g);
    const bool is_bucket = g->base.kind == OVER_DENSE_DP || g->base.kind == OVER_EXPERT_DP;
    return min_i64((int64_t)(bytes / c->unit), ceil_div(c->count, is_bucket ? WINDOW : 1));
}

int start_piece(const mpi_group *g, piece *p)
{
    queued *q = p->of;
    const collective *c = &q->c;
    if (c->kind == ALL_TO_ALL) return start_all_to_all(g->comm, c, q->layout, &p->request);
    p->units = (range){q->started, min_i64(most_units(g, c), c->count - q->started)};
    q->started += p->units.count;
    if (c->kind == ALL_REDUCE) return start_all_reduce(g, p);
    if (takes_two_levels(g, c)) return start_first_level(g, p);
    if (c->kind == ALL_GATHER) return start_all_gather(g, p);
    return g->reduces_by_all_to_all ? start_exchange_of_parts(g, p) : start_reduce_scatter(g, p);
}

/* NOLINTEND(clang-analyzer-optin.mpi.MPI-Checker) */

void add_row(void *restrict to, const void *restrict from, size_t bytes, const piece *p)
{
    const int64_t count = (int64_t)(bytes / p->of->c.unit);
    if (p->of->c.unit == sizeof(float)) {
        for (int64_t i = 0; i < count; i++) ((float *)to)[i] += ((const float *)from)[i];
    } else {
        for (int64_t i = 0; i < count; i++) ((uint64_t *)to)[i] += ((const uint64_t *)from)[i];
    }
}

void finish_piece(const mpi_group *g, const piece *p)
{
    const collective *c = &p->of->c;
    const int members = g->base.members.size;
    if (takes_two_levels(g, c)) {
        finish_levels(g, p);
        return;
    }
    for (int i = 0; c->kind == ALL_GATHER && !is_whole(p) && i < members; i++)
        memcpy(member_part(p, i), packed_part(p, i), bytes_each(p));
    for (int i = 0; c->kind == REDUCE_SCATTER && g->reduces_by_all_to_all && i < members; i++) {
        if (i != g->rank) add_row(member_part(p, g->rank), packed_part(p, i), bytes_each(p), p);
    }
}
