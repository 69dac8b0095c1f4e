/* The GPU's memory, and the ways between it and the host. */
#include "compute/cuda/device.cuh"

#include <algorithm>

namespace on_gpu
{

void *allocate(device *dev, size_t bytes)
{
    cuda_device *g = as_cuda(dev);
    if (!ready(g)) return nullptr;
    void *memory = nullptr;
    const cudaError_t result = cudaMalloc(&memory, std::max<size_t>(bytes, 1));
    if (result == cudaErrorMemoryAllocation) fail_for_memory(g, bytes);
    if (!check(g, result, "allocate memory")) return nullptr;
    clear(dev, memory, bytes);
    return memory;
}

/* cudaFree waits for all that is queued. */
void release(device *dev, void *memory, size_t /*bytes*/)
{
    if (memory && cudaSetDevice(as_cuda(dev)->gpu.index) == cudaSuccess) cudaFree(memory);
}

double available(device *dev)
{
    size_t unused = 0, all = 0;
    if (ready(as_cuda(dev)))
        check(as_cuda(dev), cudaMemGetInfo(&unused, &all), "report its memory");
    return static_cast<double>(unused);
}

/* Sizes vary with the routing, so its own memory grows by a margin. */
void *scratch(cuda_device *g, size_t bytes)
{
    if (!ready(g)) return nullptr;
    if (g->scratch && bytes <= g->scratch_bytes) return g->scratch;
    if (g->unshard) {
        g->scratch_bytes = std::max<size_t>(bytes, 1);
        g->scratch = g->unshard(g->scratch_bytes);
        if (!g->scratch) fail_for_memory(g, bytes);
    } else {
        /* Freeing would wait too, but could hold up the thread that watches NCCL's deadline. */
        check(g, cudaStreamSynchronize(main_stream(g)), "do its work");
        release(&g->gpu.base, g->scratch, g->scratch_bytes);
        g->scratch_bytes = bytes + bytes / 8;
        g->scratch = allocate(&g->gpu.base, g->scratch_bytes);
    }
    return g->scratch;
}

static void wait_and_deliver(cuda_device *g)
{
    const bool well = ready(g) && check(g, cudaStreamSynchronize(main_stream(g)), "do its work");
    mailbox *mail = &g->mail;
    for (int i = 0; i < mail->delivery_count; i++) {
        const mailbox::delivery &d = mail->deliveries[i];
        if (well)
            memcpy(d.host, mail->memory + d.at, d.bytes);
        else
            memset(d.host, 0, d.bytes);
    }
    mail->delivery_count = 0;
    if (well) mail->used = 0;
}

/* Where the next piece of a copy lies in the mailbox. */
static size_t reserve(cuda_device *g, size_t bytes)
{
    mailbox *mail = &g->mail;
    if (mail->used + bytes > mailbox::BYTES || mail->delivery_count == mailbox::MAX_DELIVERIES)
        wait_and_deliver(g);
    const size_t at = mail->used;
    mail->used += (bytes + ARENA_ALIGNMENT - 1) / ARENA_ALIGNMENT * ARENA_ALIGNMENT;
    return at;
}

void upload(device *dev, void *to, const void *host, size_t bytes)
{
    cuda_device *g = as_cuda(dev);
    for (size_t done = 0; done < bytes; done += mailbox::BYTES) {
        const size_t piece = std::min(bytes - done, mailbox::BYTES), at = reserve(g, piece);
        if (!ready(g)) return;
        memcpy(g->mail.memory + at, static_cast<const char *>(host) + done, piece);
        check(g,
              cudaMemcpyAsync(static_cast<char *>(to) + done, g->mail.memory + at, piece,
                              cudaMemcpyHostToDevice, main_stream(g)),
              "take data from the host");
    }
}

void download_async(device *dev, void *host, const void *from, size_t bytes)
{
    cuda_device *g = as_cuda(dev);
    for (size_t done = 0; done < bytes; done += mailbox::BYTES) {
        const size_t piece = std::min(bytes - done, mailbox::BYTES), at = reserve(g, piece);
        g->mail.deliveries[g->mail.delivery_count++] = {static_cast<char *>(host) + done, at,
                                                        piece};
        if (ready(g))
            check(g,
                  cudaMemcpyAsync(g->mail.memory + at, static_cast<const char *>(from) + done,
                                  piece, cudaMemcpyDeviceToHost, main_stream(g)),
                  "give data to the host");
    }
}

void download(device *dev, void *host, const void *from, size_t bytes)
{
    download_async(dev, host, from, bytes);
    wait_and_deliver(as_cuda(dev));
}

void synchronize(device *dev)
{
    if (as_cuda(dev)->mail.delivery_count) wait_and_deliver(as_cuda(dev));
}

void clear(device *dev, void *memory, size_t bytes)
{
    cuda_device *g = as_cuda(dev);
    if (bytes && ready(g))
        check(g, cudaMemsetAsync(memory, 0, bytes, main_stream(g)), "clear memory");
}

} // namespace on_gpu
