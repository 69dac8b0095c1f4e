/* One matrix product by cuBLAS. */
#pragma once

#include "compute/cuda/vec.cuh"

namespace on_gpu
{

/* cuBLAS is told that operands are aligned to this and no more, so that its choice of an algorithm
 * follows from the shapes, and not from where a layout has put them. */
constexpr uint32_t BLAS_ALIGNMENT = 16;

/* What NVIDIA recommends for Hopper. It must be aligned to 256 bytes. */
constexpr size_t WORKSPACE_BYTES = 32 << 20;

inline bool suits_blas(const tensor &t)
{
    return is_aligned(t.data, BLAS_ALIGNMENT) &&
           dtype_bytes(t.type, t.stride) % BLAS_ALIGNMENT == 0;
}

struct factor {
    tensor values;
    bool transposed;
};

/* A stream, with a workspace that no other uses. */
struct blas_lane {
    cudaStream_t stream;
    void *workspace;
};

/* out = a b + add, summed in fp32. All suit cuBLAS, and none is empty. `a` and `b` are both narrow
 * or neither, and `out` may be narrow if they are. `add` is none, or like `out`, or `out` itself.
 */
void multiply(cuda_device *g, blas_lane on, tensor out, factor a, factor b, tensor add);

} // namespace on_gpu
