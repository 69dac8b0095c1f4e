/* The products of a few matrices, with what has to come before and after them. One kernel first
 * gathers, rounds and aligns all the operands that need it; one adds all the shares at the end. */
#pragma once

#include "compute/cuda/accumulate.cuh"
#include "compute/cuda/blas.cuh"

namespace on_gpu
{

constexpr int BATCH_MATRICES = 8;
static_assert(BATCH_MATRICES * MAX_PARTS <= share_list::MOST, "a batch has one list of shares");

struct staging_list {
    struct staging {
        tensor to;
        indexed_rows from;
    } at[BATCH_MATRICES * (MAX_PARTS + 1)];
    int count;
};

/* out = a b + add + the biases times the gate */
struct product {
    tensor out;
    factor a, b;
    tensor add;
    const weight *biases; /* host, [parts]; or NULL */
    int parts;
    const float *gate;
    /* Host: the rows of `a` that get a call each, `apart` entries apart; NULL: all at once. */
    const row_span *segments;
    int sources, apart;

    tensor raw; /* where cuBLAS writes: `out`, or room from which it is finished */
};

struct batch {
    dtype operand_type; /* of cuBLAS's two input matrices: fp32, or bf16 in bf16 precision */
    arena room;
    staging_list stagings;
    product products[BATCH_MATRICES];
    int product_count;
    share_list shares;

    /* These give operands as cuBLAS needs them, which are filled when the batch runs. */
    tensor rows(indexed_rows from, row_span span);
    tensor stacked(const weight *weights, int parts);

    void add(product p);
    bool is_full() const;
    void run_on(cuda_device *g, blas_lane on) const;
};

} // namespace on_gpu
