/* A device: memory, and the table of operations on it. Calls take effect in the order made. */
#pragma once

#include "base/error.h"
#include "compute/operations.h"

typedef struct {
    void *(*allocate)(device *dev, size_t bytes); /* zeroed and 64-byte aligned, or NULL */
    void (*release)(device *dev, void *memory, size_t bytes);
    double (*available)(device *dev); /* bytes */
    void (*upload)(device *dev, void *to, const void *host, size_t bytes);
    /* Waits for all earlier calls, even for no bytes. */
    void (*download)(device *dev, void *host, const void *from, size_t bytes);
    /* Does not wait. The bytes are there after the next `download` or `settle`. */
    void (*download_async)(device *dev, void *host, const void *from, size_t bytes);
    void (*synchronize)(device *dev);
    void (*clear)(device *dev, void *memory, size_t bytes);
    void (*copy)(device *dev, tensor to, tensor from);
    void (*swap)(device *dev, float *a, float *b, int64_t count);
} memory_operations;

typedef struct profile profile;

/* Once a call has failed, the later ones do nothing, and downloads give zeros. So the arithmetic
 * need not check each call, as long as the status is read before a result is kept. */
struct device {
    const operations *ops;
    const memory_operations *memory;
    void (*close)(device *dev);
    moiety_status fault;
    moiety_error cause;
    struct profile *profile; /* or NULL */
    /* NULL, or an atomic_bool. Once that is true, the results are not wanted, and an operation may
     * leave its floats unwritten. It still writes every index and count. */
    const void *cancelled;
};

static inline bool device_is_cancelled(const device *dev)
{
    return dev->cancelled && __atomic_load_n((const bool *)dev->cancelled, __ATOMIC_RELAXED);
}

/* What the layers adapt to, also when they plan with no device. All zero is the exact CPU. */
typedef struct {
    bool gpu;
    bool bf16;    /* the products' inputs are rounded to it */
    bool inexact; /* the rows of several micro-batches may be taken together */
} compute_mode;

/* Of the calls that have been waited for. */
moiety_status device_status(const device *dev, moiety_error *err);

/* The CPU, on `threads` threads (0: all that this process may use) and the named instruction set
 * (NULL: the one in MOIETY_ISA, or else the fastest). Neither changes a bit of any result. */
moiety_status cpu_open(device **out, int threads, const char *isa, moiety_error *err);

/* For a CPU whose operations alternate with other OpenMP code, such as PyTorch's. That code's
 * threads would still be spinning on the cores that the device's own need, so it uses those. */
void cpu_use_openmp(device *dev);

enum { MAX_THREADS = 1024 };

/* For a process that has this many cores, unless OMP_NUM_THREADS says otherwise. */
int cpu_default_threads(int cores);

static inline void device_close(device *dev)
{
    if (dev) dev->close(dev);
}

/* An allocation that knows how to free itself. All zero is none. */
typedef struct {
    device *dev;
    void *memory;
    size_t bytes;
} device_buffer;

moiety_status device_buffer_allocate(device_buffer *block, device *dev, size_t bytes,
                                     moiety_error *err);
void device_buffer_free(device_buffer *block);
