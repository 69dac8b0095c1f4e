/* Opens and closes the CPU and GPU devices that `moiety.torch` computes on. */
#include "native.h"

moiety_status moiety_py_cpu_open(device **out, int threads, bool bf16, moiety_error *err)
{
    moiety_status status = cpu_open(out, (int)min_i64(threads, MAX_THREADS), NULL, err);
    if (status) return status;
    cpu_use_openmp(*out);
    if (bf16 && (status = cpu_use_bf16(*out, NULL, err))) {
        device_close(*out);
        *out = NULL;
    }
    return status;
}

moiety_status moiety_py_gpu_open(device **out, int index, moiety_error *err)
{
    gpu_device *gpu;
    const moiety_status status = gpu_open(&gpu, index, false, err);
    *out = gpu ? &gpu->base : NULL;
    return status;
}

void moiety_py_device_close(device *dev)
{
    device_close(dev);
}

void moiety_py_gpu_enter(gpu_device *gpu, void *stream, scratch_allocator *allocator, bool bf16)
{
    gpu->enter(gpu, stream, allocator, bf16);
}

moiety_status moiety_py_gpu_leave(gpu_device *gpu, moiety_error *err)
{
    gpu->leave(gpu);
    return device_status(&gpu->base, err);
}
