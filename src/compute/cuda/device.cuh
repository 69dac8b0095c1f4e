/* The GPU as the host sees it: its streams, its failures, its scratch memory, and launching.
 *
 * Everything is queued on one stream, and the host waits only for results, and for scratch
 * memory to grow. No kernel adds floats
 * atomically, and the order of each sum follows from the shapes alone. */
#pragma once

#include "base/arena.h"
#include "base/integer.h"
#include "compute/gpu.h"

#include <cublasLt.h>
#include <cuda_runtime.h>
#include <type_traits>

namespace on_gpu
{

constexpr int WARP = 32, BLOCK_THREADS = 256, BLOCK_WARPS = BLOCK_THREADS / WARP;

/* Streams on which the products of one call run side by side. */
constexpr int MAX_LANES = 4;

/* Host memory that the GPU reaches by itself, so that a copy need not wait. It is handed out in
 * order, and is free again once the stream has been waited for. */
struct mailbox {
    struct delivery {
        void *host;
        size_t at, bytes;
    };
    static constexpr size_t BYTES = 8 << 20;
    static constexpr int MAX_DELIVERIES = 16;

    char *memory;
    size_t used;
    delivery deliveries[MAX_DELIVERIES];
    int delivery_count;
};

struct cuda_device {
    gpu_device gpu;
    bool bf16;
    cudaStream_t own_stream, side_streams[MAX_LANES - 1];
    cudaEvent_t handover; /* orders one stream after another */
    cudaEvent_t left;     /* the end of the work for the latest caller that entered */
    cublasLtHandle_t blas;
    mailbox mail;
    scratch_allocator *unshard; /* or NULL */
    void *scratch;
    size_t scratch_bytes;
};

inline cuda_device *as_cuda(device *dev)
{
    return reinterpret_cast<cuda_device *>(dev);
}

inline cudaStream_t main_stream(const cuda_device *g)
{
    return static_cast<cudaStream_t>(g->gpu.stream);
}

/* The first failure stands. `what` completes "it failed to ...". */
void fail(cuda_device *g, const char *what, const char *reason);
void fail_for_memory(cuda_device *g, size_t bytes);
bool check(cuda_device *g, cudaError_t result, const char *what);

/* Makes it this thread's GPU. False after a failure. */
bool ready(cuda_device *g);

/* What `later` is given from now on waits for what `earlier` has been given. */
void order_streams(cuda_device *g, cudaStream_t earlier, cudaStream_t later);

/* Memory for one operation, which the next may overwrite. It is aligned to 256 bytes. */
void *scratch(cuda_device *g, size_t bytes);

/* Calls `cut(arena *)` once to measure, and again on scratch memory. False if there is none. */
template <class Cut> bool cut_scratch(cuda_device *g, const Cut &cut)
{
    arena room = {};
    cut(&room);
    room = {scratch(g, room.peak), room.peak};
    if (room.memory) cut(&room);
    return room.memory != nullptr;
}

template <class T> T *take(arena *a, int64_t count)
{
    return static_cast<T *>(arena_alloc(a, static_cast<size_t>(count) * sizeof(T)));
}

/* With its rows 16 bytes apart. */
inline tensor take_aligned(arena *a, int64_t rows, int64_t cols, dtype type)
{
    const int64_t stride = round_up(cols, type == DTYPE_F32 ? 4 : 8);
    return tensor_cols(
        tensor_of(arena_alloc(a, dtype_bytes(type, rows * stride)), type, rows, stride), 0, cols);
}

struct grid {
    int64_t blocks;
    int threads = BLOCK_THREADS;
    int layers = 1; /* blockIdx.y */
    size_t shared_bytes = 0;
};

template <class Job>
void launch_on(cuda_device *g, cudaStream_t stream, void (*kernel)(Job), grid shape, const Job &job)
{
    if (shape.blocks == 0 || shape.layers == 0 || !ready(g)) return;
    if (shape.blocks > INT32_MAX) return fail(g, "start a kernel", "a tensor is too large");
    cudaLaunchConfig_t config = {};
    config.gridDim = dim3(static_cast<unsigned>(shape.blocks), static_cast<unsigned>(shape.layers));
    config.blockDim = dim3(static_cast<unsigned>(shape.threads));
    config.dynamicSmemBytes = shape.shared_bytes;
    config.stream = stream;
    if (shape.shared_bytes)
        check(g,
              cudaFuncSetAttribute(reinterpret_cast<const void *>(kernel),
                                   cudaFuncAttributeMaxDynamicSharedMemorySize,
                                   static_cast<int>(shape.shared_bytes)),
              "reserve shared memory");
    check(g, cudaLaunchKernelEx(&config, kernel, job), "start a kernel");
}

template <class Job> void launch(cuda_device *g, void (*kernel)(Job), grid shape, const Job &job)
{
    launch_on(g, main_stream(g), kernel, shape, job);
}

/* The two tables say what these do. */
template <class Entry> using as_in_table = std::remove_pointer_t<Entry>;
#define DECLARE(table, entry) as_in_table<decltype(table::entry)> entry

DECLARE(memory_operations, allocate);
DECLARE(memory_operations, release);
DECLARE(memory_operations, available);
DECLARE(memory_operations, upload);
DECLARE(memory_operations, download);
DECLARE(memory_operations, download_async);
DECLARE(memory_operations, synchronize);
DECLARE(memory_operations, clear);
DECLARE(memory_operations, copy);
DECLARE(memory_operations, swap);

#define DECLARE_OPERATION(entry) DECLARE(operations, entry);
EACH_OPERATION(DECLARE_OPERATION)

} // namespace on_gpu
