/* The emulated GPU. Work that is queued on a stream is done as late as can be, and device memory
 * can be touched only while it is being done.
 *
 * These variables of the environment set it up:
 *     EMULATED_GPUS     how many there are; 1 without it, and -1 for no driver
 *     EMULATED_BYTES    of memory
 *     EMULATED_KERNEL   the number of the kernel, from 1, that fails
 *     EMULATED_COPY     likewise of the copy to the host
 *     EMULATED_NETWORK  likewise of NCCL's group
 *     EMULATED_STALL    the number of the group that never ends
 *     EMULATED_REPORT   a file that gets the number of times that the host has waited
 */
#pragma once

#include "threads.hpp"

namespace emulation
{

long long setting(const char *name, long long otherwise);

/* Returns false if it has to be tried again later. */
typedef std::function<bool()> work;

cudaError_t enqueue(cudaStream_t stream, work w);

/* Does what can be done of a stream's work. Returns whether that was all. */
bool advance(cudaStream_t stream);

/* Waits for one stream, or with NULL for all. */
cudaError_t wait_for(cudaStream_t stream);

/* From now on nothing is done, and every call fails, as after an illegal address. */
void break_down();

enum class memory { UNKNOWN, DEVICE, PINNED };

/* UNKNOWN unless all of the bytes lie in one allocation. */
memory memory_at(const void *address, size_t bytes);

void open_memory(bool open);

} // namespace emulation
