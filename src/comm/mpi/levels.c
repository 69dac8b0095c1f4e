/* Reduce-scatter and all-gather in a group that has several members on each of several machines.
 *
 * The nonblocking ones of Open MPI and MPICH may send between all pairs of ranks, so that each
 * member of a machine sends the same bytes over the network. Here a piece takes two of MPI's
 * collectives, one within each machine and one across the machines. So no byte reaches a machine
 * twice. Each half of the piece's buffer has room for all members' units, in the order of `places`.
 */
#include "comm/mpi/module.h"

#include <string.h>

/* Open MPI's own nonblocking reduce-scatter sums everything on one rank, and then scatters it. An
 * all-to-all and a local sum move only the bytes of a ring. */
#ifdef OPEN_MPI
enum { PREFERS_ALL_TO_ALL = true };
#else
enum { PREFERS_ALL_TO_ALL = false };
#endif

/* ---- Making the levels ---- */

static int make_levels(mpi_group *g, MPI_Comm machine)
{
    int place, first_member, machine_number;
    MPI_Comm_rank(machine, &place);
    g->within.reducing = machine;
    int code = MPI_Allreduce(&g->rank, &first_member, 1, MPI_INT, MPI_MIN, machine);
    if (!code) code = MPI_Comm_split(g->comm, place, first_member, &g->across.reducing);
    if (!code) code = MPI_Comm_dup(g->within.reducing, &g->within.gathering);
    if (!code) code = MPI_Comm_dup(g->across.reducing, &g->across.gathering);
    if (code) return code;
    g->has_levels = true;
    MPI_Comm_size(g->within.reducing, &g->within.size);
    MPI_Comm_size(g->across.reducing, &g->across.size);
    MPI_Comm_rank(g->across.reducing, &machine_number);
    place = place * g->across.size + machine_number;
    return MPI_Allgather(&place, 1, MPI_INT, g->places, 1, MPI_INT, g->comm);
}

int find_levels(mpi_group *g, MPI_Comm comm)
{
    MPI_Comm machine;
    int members, sharing = 0;
    int code = MPI_Comm_split_type(comm, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &machine);
    if (code) return code;
    MPI_Comm_size(comm, &members);
    if (g) MPI_Comm_size(machine, &sharing);
    int most[] = {sharing, -sharing};
    code = MPI_Allreduce(MPI_IN_PLACE, most, 2, MPI_INT, MPI_MAX, comm);
    const bool is_even = g && !code && most[0] == -most[1];
    if (is_even) g->reduces_by_all_to_all = PREFERS_ALL_TO_ALL;
    if (is_even && sharing > 1 && sharing < members) return make_levels(g, machine);
    MPI_Comm_free(&machine);
    return code;
}

void free_levels(mpi_group *g)
{
    if (!g->has_levels) return;
    MPI_Comm_free(&g->within.reducing);
    MPI_Comm_free(&g->within.gathering);
    MPI_Comm_free(&g->across.reducing);
    MPI_Comm_free(&g->across.gathering);
}

/* ---- A piece ---- */

static char *second_half(const mpi_group *g, const piece *p)
{
    return (char *)p->packed + (size_t)g->base.members.size * bytes_each(p);
}

/* Returns the bytes of one member's units on all machines. */
static size_t row_bytes(const mpi_group *g, const piece *p)
{
    return (size_t)g->across.size * bytes_each(p);
}

/* NOLINTBEGIN(clang-analyzer-optin.mpi.MPI-Checker): it takes only MPI_Wait for a wait */

/* `from` has `bytes` bytes for each member of the level, and `to` has room for as many. */
static int start_reducing(const level *l, piece *p, const char *from, char *to, size_t bytes)
{
    const collective *c = &p->of->c;
    const int count = (int)(bytes / c->unit);
    MPI_Datatype type = summed_type(c);
    return PREFERS_ALL_TO_ALL
               ? MPI_Ialltoall(from, count, type, to, count, type, l->reducing, &p->request)
               : MPI_Ireduce_scatter_block(from, to, count, type, MPI_SUM, l->reducing,
                                           &p->request);
}

/* Leaves this member's sum at the start of `to`. */
static char *finish_reducing(const level *l, const piece *p, char *to, size_t bytes)
{
    for (int i = 1; PREFERS_ALL_TO_ALL && i < l->size; i++)
        add_row(to, to + (size_t)i * bytes, bytes, p);
    return to;
}

static int start_gathering(const level *l, piece *p, const char *from, char *to, size_t bytes)
{
    return MPI_Iallgather(from, (int)bytes, MPI_BYTE, to, (int)bytes, MPI_BYTE, l->gathering,
                          &p->request);
}

int start_first_level(const mpi_group *g, piece *p)
{
    const collective *c = &p->of->c;
    const size_t bytes = bytes_each(p);
    if (c->kind == ALL_GATHER)
        return start_gathering(&g->across, p, (const char *)c->send + p->units.begin, p->packed,
                               bytes);
    for (int i = 0; i < g->base.members.size; i++)
        memcpy((char *)p->packed + (size_t)g->places[i] * bytes, member_part(p, i), bytes);
    return start_reducing(&g->within, p, p->packed, second_half(g, p), row_bytes(g, p));
}

int start_second_level(const mpi_group *g, piece *p)
{
    if (p->of->c.kind == ALL_GATHER)
        return start_gathering(&g->within, p, p->packed, second_half(g, p), row_bytes(g, p));
    const char *sums = finish_reducing(&g->within, p, second_half(g, p), row_bytes(g, p));
    return start_reducing(&g->across, p, sums, p->packed, bytes_each(p));
}

/* NOLINTEND(clang-analyzer-optin.mpi.MPI-Checker) */

void finish_levels(const mpi_group *g, const piece *p)
{
    const size_t bytes = bytes_each(p);
    if (p->of->c.kind == REDUCE_SCATTER) {
        memcpy(member_part(p, g->rank), finish_reducing(&g->across, p, p->packed, bytes), bytes);
        return;
    }
    for (int i = 0; i < g->base.members.size; i++)
        memcpy(member_part(p, i), second_half(g, p) + (size_t)g->places[i] * bytes, bytes);
}
