/* One piece of a collective, as a call of MPI's. A piece of a reduce-scatter or an all-gather has
 * some units of every member's part, and those are packed together. */
#include "comm/mpi/module.h"

#include <string.h>

/* A piece has at least this much for each member, however large the group is. */
enum { MIN_PART_BYTES = 64 << 10 };

static size_t part_bytes(const mpi_group *g)
{
    return (size_t)max_i64(PIECE_BYTES / g->base.members.size, MIN_PART_BYTES);
}

size_t packed_bytes(const mpi_group *g)
{
    return part_bytes(g) * (size_t)g->base.members.size;
}

static MPI_Datatype summed_type(const collective *c)
{
    return c->unit == sizeof(float) ? MPI_FLOAT : MPI_UINT64_T;
}

static char *unit_at(const collective *c, const void *buffer, int64_t index)
{
    return (char *)buffer + (size_t)index * c->unit;
}

/* Returns a member's units of the piece, in the collective's `data`. */
static char *member_part(const queued *q, int member)
{
    return unit_at(&q->c, q->c.data, member * q->c.count + q->piece.begin);
}

static size_t bytes_each(const queued *q)
{
    return (size_t)q->piece.count * q->c.unit;
}

static char *packed_part(const queued *q, void *packed, int member)
{
    return (char *)packed + (size_t)member * bytes_each(q);
}

/* A collective of one piece is packed as it is. */
static bool is_whole(const queued *q)
{
    return q->piece.count == q->c.count;
}

/* NOLINTBEGIN(clang-analyzer-optin.mpi.MPI-Checker): it takes only MPI_Wait for a wait */

/* Open MPI takes its tree algorithm for any all-reduce that is in place. */
static int start_all_reduce(mpi_group *g, const queued *q)
{
    const bool is_large = bytes_each(q) >= MIN_PART_BYTES;
    const void *from =
        is_large ? memcpy(g->packed, member_part(q, 0), bytes_each(q)) : MPI_IN_PLACE;
    return MPI_Iallreduce(from, member_part(q, 0), (int)q->piece.count, summed_type(&q->c), MPI_SUM,
                          g->comm, &g->request);
}

static int start_reduce_scatter(mpi_group *g, const queued *q)
{
    const MPI_Datatype type = summed_type(&q->c);
    const int count = (int)q->piece.count;
    char *parts = (char *)g->packed + (g->reduces_by_all_to_all ? packed_bytes(g) : 0);
    for (int i = 0; i < g->base.members.size; i++)
        memcpy(packed_part(q, parts, i), member_part(q, i), bytes_each(q));
    if (g->reduces_by_all_to_all)
        return MPI_Ialltoall(parts, count, type, g->packed, count, type, g->comm, &g->request);
    return MPI_Ireduce_scatter_block(parts, member_part(q, g->rank), count, type, MPI_SUM, g->comm,
                                     &g->request);
}

static int start_all_gather(mpi_group *g, const queued *q)
{
    const char *own = unit_at(&q->c, q->c.send, q->piece.begin);
    const bool in_place = is_whole(q) && own == member_part(q, g->rank);
    const int bytes = (int)bytes_each(q);
    return MPI_Iallgather(in_place ? MPI_IN_PLACE : own, bytes, MPI_BYTE,
                          is_whole(q) ? q->c.data : g->packed, bytes, MPI_BYTE, g->comm,
                          &g->request);
}

static bool are_all_zero(const int *counts, ptrdiff_t n)
{
    while (n > 0 && counts[n - 1] == 0) n--;
    return n == 0;
}

/* An empty buffer may have the address of the other one, which Open MPI takes for MPI_IN_PLACE. So
 * it gets an address of its own. */
static int start_all_to_all(mpi_group *g, queued *q)
{
    const ptrdiff_t n = g->base.members.size;
    const int *sent = q->layout, *received = q->layout + 2 * n;
    const void *from = are_all_zero(sent, n) ? (void *)&q->next : q->c.send;
    void *to = are_all_zero(received, n) ? (void *)&q->piece : q->c.data;
    MPI_Datatype unit;
    MPI_Type_contiguous((int)q->c.unit, MPI_BYTE, &unit);
    MPI_Type_commit(&unit);
    const int code = MPI_Ialltoallv(from, sent, sent + n, unit, to, received, received + n, unit,
                                    g->comm, &g->request);
    MPI_Type_free(&unit);
    return code;
}

/* NOLINTEND(clang-analyzer-optin.mpi.MPI-Checker) */

int start_piece(mpi_group *g, queued *q)
{
    const collective *c = &q->c;
    if (c->kind == ALL_TO_ALL) return start_all_to_all(g, q);
    const size_t most = c->kind == ALL_REDUCE ? packed_bytes(g) : part_bytes(g);
    const int64_t begin = range_end(q->piece);
    q->piece = (range){begin, min_i64((int64_t)(most / c->unit), c->count - begin)};
    if (c->kind == REDUCE_SCATTER) return start_reduce_scatter(g, q);
    return c->kind == ALL_GATHER ? start_all_gather(g, q) : start_all_reduce(g, q);
}

bool finish_piece(const mpi_group *g, const queued *q)
{
    const int members = g->base.members.size;
    for (int i = 0; q->c.kind == ALL_GATHER && !is_whole(q) && i < members; i++)
        memcpy(member_part(q, i), packed_part(q, g->packed, i), bytes_each(q));
    for (int i = 0; q->c.kind == REDUCE_SCATTER && g->reduces_by_all_to_all && i < members; i++) {
        if (i != g->rank)
            MPI_Reduce_local(packed_part(q, g->packed, i), member_part(q, g->rank),
                             (int)q->piece.count, summed_type(&q->c), MPI_SUM);
    }
    return q->c.kind == ALL_TO_ALL || range_end(q->piece) == q->c.count;
}
