/* A kernel's threads on the CPU. Each is a fiber, which runs until it has to meet others. */
#pragma once

#include <cstdint>
#include <cstring>
#include <cuda_runtime.h>
#include <functional>

namespace emulation
{

constexpr int LANES = 32;
constexpr size_t MAX_SHARED_BYTES = 99 << 10; /* the least that a supported GPU has */

struct thread_place {
    uint3 thread, block;
    dim3 block_size, grid_size;
    char *shared;
    size_t shared_bytes;
};

extern thread_place place;

/* Reports a misuse that a GPU might punish with wrong numbers or a hang, and aborts. */
[[noreturn]] void misuse(const char *what);

inline int lane()
{
    return static_cast<int>(place.thread.x % LANES);
}

void meet_block();

struct offering {
    alignas(8) char bytes[32];
};

/* Gives what each lane of the warp has offered, which lasts until they have met again. */
const offering *exchange(const void *mine, size_t bytes);

template <class T> struct offerings {
    const offering *all;

    T operator[](int of_lane) const
    {
        T value;
        memcpy(&value, all[of_lane].bytes, sizeof value);
        return value;
    }
};

template <class T> offerings<T> meet_warp(const T &mine)
{
    static_assert(sizeof mine <= sizeof(offering));
    return {exchange(&mine, sizeof mine)};
}

/* A copy into shared memory that is made only once its thread waits for it. */
void defer_copy(void *to, const void *from, size_t bytes);
void make_copies();

void run_grid(const cudaLaunchConfig_t &config, const std::function<void()> &kernel);

/* Queues that. */
cudaError_t launch(const cudaLaunchConfig_t &config, const void *name,
                   std::function<void()> kernel);

} // namespace emulation
