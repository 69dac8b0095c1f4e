/* A batch of GEMMs, with the kernels before and after them. First one staging kernel gathers,
 * converts and aligns all operands that need it. At the end one kernel accumulates all weight
 * gradients. */
#pragma once

#include "compute/cuda/accumulate.cuh"
#include "compute/cuda/blas.cuh"

namespace on_gpu
{

constexpr int BATCH_MATRICES = 8;
static_assert(BATCH_MATRICES * MAX_PARTS <= grad_update_list::CAPACITY,
              "a batch has one list of gradient updates");

struct staging_list {
    struct staging {
        tensor to;
        indexed_rows from;
    } at[BATCH_MATRICES * (MAX_PARTS + 1)];
    int count;
};

/* out = a b + add + bias * gate */
struct gemm {
    tensor out;
    operand a, b;
    tensor add;
    const weight *biases; /* host, [parts]; or NULL */
    int parts;
    const float *gate;
    /* Host, or NULL: `sources` segments of the rows of `a`, `segment_stride` entries apart. Each
     * segment gets its own cuBLAS call. With NULL, one call takes all rows. */
    const row_span *segments;
    int sources, segment_stride;

    tensor raw; /* Where cuBLAS writes: `out`, or a buffer from which the epilogue fills `out`. */
};

struct gemm_batch {
    dtype operand_type; /* The dtype of `a` and `b`: bf16 in bf16 precision, else fp32. */
    arena buffers;
    staging_list stagings;
    gemm gemms[BATCH_MATRICES];
    int gemm_count;
    grad_update_list grad_updates;

    /* These return an operand as cuBLAS needs it: the tensor itself if its dtype and alignment
     * allow, and otherwise a buffer that is filled when the batch runs. */
    tensor rows(indexed_rows from, row_span span);
    tensor stacked(const weight *weights, int parts);

    void add(gemm p);
    bool is_full() const;
    void run_on(cuda_device *g, blas_stream on) const;
};

} // namespace on_gpu
