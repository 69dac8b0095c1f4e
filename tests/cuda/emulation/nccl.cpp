/* NCCL's grouped sends and receives, over MPI, on a nonblocking communicator.
 *
 * A group is launched, in the polls that follow it, once its stream has caught up. It then holds
 * the stream until all its messages are through. Sends wait for their receives. */
#include "machine.hpp"

#include <atomic>
#include <memory>
#include <mpi.h>
#include <nccl.h>
#include <thread>
#include <vector>

using namespace emulation;

namespace
{

constexpr int TAG = 77;
constexpr char ID[] = "an emulated id";

struct transfer {
    char *data;
    size_t bytes;
    int peer;
    bool incoming;
    std::vector<char> on_host;
};

struct group {
    ncclComm_t comm;
    cudaStream_t stream;
    std::vector<transfer> transfers;
    std::vector<MPI_Request> requests;
    bool stalls, posted;
};

std::shared_ptr<group> open_group;

} // namespace

/* A communicator is never freed, since enqueued groups refer to it. */
struct ncclComm {
    int rank, size;
    std::thread::id owner;
    std::atomic<bool> aborted;
    ncclResult_t error;
    long long groups;
    std::shared_ptr<group> launching;
};

namespace
{

void deliver_own(group &g)
{
    auto to = g.transfers.begin();
    for (const transfer &from : g.transfers) {
        if (from.peer != g.comm->rank || from.incoming) continue;
        while (to != g.transfers.end() && (to->peer != from.peer || !to->incoming)) ++to;
        if (to == g.transfers.end() || to->bytes != from.bytes)
            report_misuse("a rank's send to itself has no receive");
        to++->on_host = from.on_host;
    }
}

void post(group &g)
{
    for (transfer &t : g.transfers) {
        t.on_host.resize(t.bytes);
        if (!t.incoming) memcpy(t.on_host.data(), t.data, t.bytes);
        if (t.peer == g.comm->rank) continue;
        const auto bytes = static_cast<int>(t.bytes);
        MPI_Request *request = &g.requests.emplace_back();
        if (t.incoming)
            MPI_Irecv(t.on_host.data(), bytes, MPI_BYTE, t.peer, TAG, MPI_COMM_WORLD, request);
        else
            MPI_Issend(t.on_host.data(), bytes, MPI_BYTE, t.peer, TAG, MPI_COMM_WORLD, request);
    }
    deliver_own(g);
    g.posted = true;
}

bool make_progress(const std::shared_ptr<group> &g)
{
    if (g->comm->aborted) {
        g->comm->launching = g; /* MPI may still write to its buffers */
        return true;
    }
    if (!g->posted) post(*g);
    int done = 1;
    if (!g->requests.empty() &&
        MPI_Testall(static_cast<int>(g->requests.size()), g->requests.data(), &done,
                    MPI_STATUSES_IGNORE) != MPI_SUCCESS)
        report_misuse("a send and its receive differ in size");
    if (!done || g->stalls) return false;
    for (const transfer &t : g->transfers) {
        if (t.incoming) memcpy(t.data, t.on_host.data(), t.bytes);
    }
    return true;
}

ncclResult_t list(const transfer &t, ncclDataType_t type, ncclComm_t comm, cudaStream_t stream)
{
    if (!open_group || comm->aborted || comm->launching)
        report_misuse("NCCL is called outside a group, or is not ready");
    if (memory_at(t.data, t.bytes) != memory::DEVICE)
        report_misuse("NCCL is given memory that is not the device's");
    if (type != ncclUint8 || t.peer < 0 || t.peer >= comm->size) return ncclInvalidArgument;
    open_group->comm = comm;
    open_group->stream = stream;
    open_group->transfers.push_back(t);
    return ncclSuccess;
}

} // namespace

ncclResult_t ncclGetUniqueId(ncclUniqueId *uniqueId)
{
    *uniqueId = {};
    memcpy(uniqueId, ID, sizeof ID);
    return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int nranks, ncclUniqueId commId, int rank,
                                    ncclConfig_t *config)
{
    if (strcmp(commId.internal, ID) != 0 || config->blocking != 0) return ncclInvalidArgument;
    *comm = new ncclComm{rank, nranks, std::this_thread::get_id()};
    return ncclInProgress;
}

ncclResult_t ncclGroupStart()
{
    open_group = std::make_shared<group>();
    return ncclSuccess;
}

ncclResult_t ncclSend(const void *sendbuff, size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t stream)
{
    return list({static_cast<char *>(const_cast<void *>(sendbuff)), count, peer, false}, datatype,
                comm, stream);
}

ncclResult_t ncclRecv(void *recvbuff, size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t stream)
{
    return list({static_cast<char *>(recvbuff), count, peer, true}, datatype, comm, stream);
}

ncclResult_t ncclGroupEnd()
{
    const std::shared_ptr<group> g = std::move(open_group);
    if (!g->comm) return ncclSuccess;
    g->stalls = ++g->comm->groups == setting("EMULATED_STALL", 0);
    g->comm->launching = g;
    return ncclInProgress;
}

/* Only the thread that made the communicator may call MPI. */
ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *asyncError)
{
    if (comm->aborted) report_misuse("a communicator is used after it was aborted");
    if (comm->launching && std::this_thread::get_id() == comm->owner &&
        advance(comm->launching->stream)) {
        const std::shared_ptr<group> g = std::move(comm->launching);
        if (comm->groups == setting("EMULATED_NETWORK", 0)) comm->error = ncclRemoteError;
        enqueue(g->stream, [g] { return make_progress(g); });
        advance(g->stream);
    }
    *asyncError = comm->launching ? ncclInProgress : comm->error;
    return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm)
{
    comm->aborted = true;
    return ncclSuccess;
}

const char *ncclGetErrorString(ncclResult_t result)
{
    return result == ncclRemoteError ? "the emulated network failed" : "an argument is wrong";
}

const char *ncclGetLastError(ncclComm_t /*comm*/)
{
    return "no more is known";
}
