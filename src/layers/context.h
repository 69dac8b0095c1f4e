/* What every layer is handed: a device, memory and the mesh. Layers themselves hold no state.
 *
 * A layer's forward pass takes what its backward pass will need from `keep`, and describes it in a
 * `saved` that the caller owns. Anything else comes from `work` and is given back before returning.
 * With no device and measuring arenas nothing is computed, and the arenas learn what a real pass of
 * that size needs. */
#pragma once

#include "base/arena.h"
#include "base/integer.h"
#include "comm/mesh.h"
#include "compute/profile.h"

typedef struct {
    device *dev;
    arena *keep, *work;
    const mesh *mesh;
    bool plans_for_worst; /* with no device: this rank's experts get all rows, not an even share */
    row_rng random;       /* with a key of this block's own */
    compute_mode mode;
} context;

/* The places in a block that draw random numbers. Their values are part of the numerics. */
typedef enum {
    SITE_JITTER,
    SITE_NOISE,
    SITE_PROBABILITIES,
    SITE_AFTER_ATTENTION,
    SITE_HIDDEN,
    SITE_AFTER_FEED,
    SITE_POSITIONS, /* before the block */
} random_site;

static inline row_rng rng_for(const context *cx, random_site site)
{
    row_rng keys = cx->random;
    keys.key = random_key_at(keys.key, site, 0);
    return keys;
}

#define COMPUTE(cx, op, ...) ((cx)->dev ? (cx)->dev->ops->op((cx)->dev, __VA_ARGS__) : (void)0)
#define MOVE(cx, op, ...) ((cx)->dev ? (cx)->dev->memory->op((cx)->dev, __VA_ARGS__) : (void)0)

/* Adds one share to the sinks of a product's weights and biases. With `fills`, those of the weights
 * are plain and unwritten, and get only this share. */
static inline void put_gradients(const context *cx, matrices w, indexed_rows dy, indexed_rows x,
                                 bool fills)
{
    COMPUTE(cx, linear_gradient, w, dy, x, (grad_chunking){.overwrite = fills});
    if (w.biases) COMPUTE(cx, bias_gradient, w, dy);
}

static inline void add_gradients(const context *cx, matrices w, indexed_rows dy, indexed_rows x)
{
    put_gradients(cx, w, dy, x, false);
}

/* In place. It draws the same factors each time, and so is its own backward pass. */
static inline void drop_out(const context *cx, tensor x, float rate, row_rng keys)
{
    if (rate != 0) COMPUTE(cx, apply_noise, NOISE_DROPOUT, x, x, rate, keys);
}

static inline float *alloc_floats(arena *a, int64_t count)
{
    return arena_alloc(a, (size_t)count * sizeof(float));
}

static inline int32_t *alloc_integers(arena *a, int64_t count)
{
    return arena_alloc(a, (size_t)count * sizeof(int32_t));
}

static inline tensor alloc_tensor(arena *a, int64_t rows, int64_t cols)
{
    return tensor_at(alloc_floats(a, rows * cols), rows, cols);
}

/* For a large tensor that only passes between products and activations. It may be narrow. */
static inline tensor alloc_gemm_activation(const context *cx, arena *a, int64_t rows, int64_t cols)
{
    if (!cx->mode.bf16) return alloc_tensor(a, rows, cols);
    const int64_t stride = round_up(cols, 8); /* tensor cores want rows 16 bytes apart */
    void *data = arena_alloc(a, dtype_bytes(DTYPE_BF16, rows * stride));
    return tensor_cols(tensor_of(data, DTYPE_BF16, rows, stride), 0, cols);
}

static inline int32_t *upload_integers(const context *cx, arena *a, const int32_t *host,
                                       int64_t count)
{
    int32_t *copy = alloc_integers(a, count);
    MOVE(cx, upload, copy, host, (size_t)count * sizeof *host);
    return copy;
}
