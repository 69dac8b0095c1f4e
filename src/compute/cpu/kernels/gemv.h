/* The GEMV: x W^T for so few rows of x that packing W would not pay, as in decoding. */
#pragma once

#include "compute/cpu/vec/vec.h"

/* The rows of one call. Their sums stay in registers, of which only AVX-512 has enough for 8. */
enum { GEMV_MAX_ROWS = TILE_VECS > 1 ? 8 : 4, QUANTIZED_GEMV_OUTPUTS = 2 * LANES };

/* Calls `kernel` with `rows`, which is at most GEMV_MAX_ROWS, as a constant first argument. */
// clang-format off
#define GEMV_FOR_ROWS(kernel, rows, ...) \
    switch (rows) { \
    case 1: kernel(1, __VA_ARGS__); break; \
    case 2: kernel(2, __VA_ARGS__); break; \
    case 3: kernel(3, __VA_ARGS__); break; \
    case 4: kernel(4, __VA_ARGS__); break; \
    case 5: if (GEMV_MAX_ROWS > 4) kernel(5, __VA_ARGS__); break; \
    case 6: if (GEMV_MAX_ROWS > 4) kernel(6, __VA_ARGS__); break; \
    case 7: if (GEMV_MAX_ROWS > 4) kernel(7, __VA_ARGS__); break; \
    default: if (GEMV_MAX_ROWS > 4) kernel(8, __VA_ARGS__); \
    }
// clang-format on

/* out[i][j] = dot(in[i], row j of `weights`), with the same bits as the GEMM's microkernel. `out`
 * has at most GEMV_MAX_ROWS rows. `weights` is fp32, bf16 or fp16. With `accumulates`, each
 * sum starts from what `out` holds. */
void ISA(gemv)(tensor out, const float *const *in, tensor weights, bool accumulates);

/* The same for quantized weights whose rows are whole blocks. The number of outputs is a multiple
 * of QUANTIZED_GEMV_OUTPUTS. */
void ISA(quantized_gemv)(tensor out, const float *const *in, tensor weights, bool accumulates);
