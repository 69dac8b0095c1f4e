/* For LD_PRELOAD: counts a rank's calls that start communication, through MPI's profiling
 * interface, and the bytes that they must send to other ranks with the best algorithm. When the
 * rank ends, it writes both numbers to the file calls.RANK.
 *
 * If MACHINES is set, its digit number i is the machine that MPI reports for rank i. */
#include <mpi.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

#define EXPORTED __attribute__((visibility("default")))

static atomic_long calls, bytes;

static void count_call(long units, MPI_Datatype type)
{
    int unit;
    PMPI_Type_size(type, &unit);
    calls++;
    bytes += units * unit;
}

static int rank_in(MPI_Comm comm)
{
    int rank;
    PMPI_Comm_rank(comm, &rank);
    return rank;
}

static long size_of(MPI_Comm comm)
{
    int size;
    PMPI_Comm_size(comm, &size);
    return size;
}

/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): these are shorter than MPI's */
EXPORTED int MPI_Isend(const void *data, int n, MPI_Datatype type, int to, int tag, MPI_Comm comm,
                       MPI_Request *request)
{
    count_call(to == rank_in(comm) ? 0 : n, type);
    return PMPI_Isend(data, n, type, to, tag, comm, request);
}

EXPORTED int MPI_Issend(const void *data, int n, MPI_Datatype type, int to, int tag, MPI_Comm comm,
                        MPI_Request *request)
{
    count_call(to == rank_in(comm) ? 0 : n, type);
    return PMPI_Issend(data, n, type, to, tag, comm, request);
}

EXPORTED int MPI_Irecv(void *data, int n, MPI_Datatype type, int from, int tag, MPI_Comm comm,
                       MPI_Request *request)
{
    count_call(0, type);
    return PMPI_Irecv(data, n, type, from, tag, comm, request);
}

EXPORTED int MPI_Iallreduce(const void *in, void *out, int n, MPI_Datatype type, MPI_Op op,
                            MPI_Comm comm, MPI_Request *request)
{
    count_call(2 * (size_of(comm) - 1) * n / size_of(comm), type);
    return PMPI_Iallreduce(in, out, n, type, op, comm, request);
}

EXPORTED int MPI_Ireduce_scatter_block(const void *in, void *out, int n, MPI_Datatype type,
                                       MPI_Op op, MPI_Comm comm, MPI_Request *request)
{
    count_call((size_of(comm) - 1) * n, type);
    return PMPI_Ireduce_scatter_block(in, out, n, type, op, comm, request);
}

EXPORTED int MPI_Iallgather(const void *in, int in_n, MPI_Datatype in_type, void *out, int out_n,
                            MPI_Datatype out_type, MPI_Comm comm, MPI_Request *request)
{
    count_call((size_of(comm) - 1) * out_n, out_type);
    return PMPI_Iallgather(in, in_n, in_type, out, out_n, out_type, comm, request);
}

EXPORTED int MPI_Ialltoall(const void *in, int in_n, MPI_Datatype in_type, void *out, int out_n,
                           MPI_Datatype out_type, MPI_Comm comm, MPI_Request *request)
{
    count_call((size_of(comm) - 1) * out_n, out_type);
    return PMPI_Ialltoall(in, in_n, in_type, out, out_n, out_type, comm, request);
}

EXPORTED int MPI_Ialltoallv(const void *in, const int in_n[], const int in_at[],
                            MPI_Datatype in_type, void *out, const int out_n[], const int out_at[],
                            MPI_Datatype out_type, MPI_Comm comm, MPI_Request *request)
{
    long units = -in_n[rank_in(comm)];
    for (int peer = 0; peer < size_of(comm); peer++) units += in_n[peer];
    count_call(units, in_type);
    return PMPI_Ialltoallv(in, in_n, in_at, in_type, out, out_n, out_at, out_type, comm, request);
}

EXPORTED int MPI_Comm_split(MPI_Comm comm, int color, int key, MPI_Comm *out)
{
    calls++;
    return PMPI_Comm_split(comm, color, key, out);
}

EXPORTED int MPI_Comm_split_type(MPI_Comm comm, int kind, int key, MPI_Info info, MPI_Comm *out)
{
    calls++;
    const char *machines = getenv("MACHINES");
    return machines ? PMPI_Comm_split(comm, machines[rank_in(MPI_COMM_WORLD)], key, out)
                    : PMPI_Comm_split_type(comm, kind, key, info, out);
}

EXPORTED int MPI_Allreduce(const void *in, void *out, int n, MPI_Datatype type, MPI_Op op,
                           MPI_Comm comm)
{
    count_call(n, type);
    return PMPI_Allreduce(in, out, n, type, op, comm);
}

EXPORTED int MPI_Allgather(const void *in, int in_n, MPI_Datatype in_type, void *out, int out_n,
                           MPI_Datatype out_type, MPI_Comm comm)
{
    count_call((size_of(comm) - 1) * out_n, out_type);
    return PMPI_Allgather(in, in_n, in_type, out, out_n, out_type, comm);
}

EXPORTED int MPI_Comm_dup(MPI_Comm comm, MPI_Comm *out)
{
    calls++;
    return PMPI_Comm_dup(comm, out);
}
/* NOLINTEND(readability-inconsistent-declaration-parameter-name) */

EXPORTED int MPI_Finalize(void)
{
    char path[32];
    snprintf(path, sizeof path, "calls.%d", rank_in(MPI_COMM_WORLD));
    FILE *file = fopen(path, "w");
    if (file) {
        fprintf(file, "%ld %ld\n", (long)calls, (long)bytes);
        fclose(file);
    }
    return PMPI_Finalize();
}
