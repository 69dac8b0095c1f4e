/* A GPU as a device. Its code is in a library of its own, which is loaded when one is asked for. */
#pragma once

#include "compute/device.h"

/* Gives memory that lasts until the next call of it, or until `leave`. NULL if there is none. */
typedef void *scratch_allocator(size_t bytes);

typedef struct gpu_device gpu_device;
struct gpu_device {
    device base;
    int index;    /* among those that this process sees */
    void *stream; /* the cudaStream_t on which its calls take effect */
    char uuid[16];
    char description[320]; /* all that its bits depend on: the model, and cuBLAS's version */

    /* Between these two it works on the caller's stream, and in the caller's memory. Entering also
     * forgets an earlier failure. */
    void (*enter)(gpu_device *gpu, void *stream, scratch_allocator *unshard, bool bf16);
    void (*leave)(gpu_device *gpu);
};

/* Opens the GPU at `place`, which counts round those that this process sees. */
typedef moiety_status gpu_opener(gpu_device **out, int place, bool bf16, moiety_error *err);
gpu_opener gpu_open;

/* What the library exports. The name changes with the tables. */
#define GPU_OPENER "moiety_cuda_open_v3"
