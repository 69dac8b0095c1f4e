/* The GEMV: x W^T for so few rows of x that reading W is all the work, as in decoding. */
#pragma once

#include "compute/cpu/vec/vec.h"

enum { GEMV_MAX_ROWS = 4, QUANTIZED_GEMV_OUTPUTS = 2 * LANES };

/* out[i][j] = dot(in[i], row j of `weights`), with the same bits as the GEMM's microkernel. `out`
 * has at most GEMV_MAX_ROWS rows. `weights` is fp32, bf16 or fp16. With `accumulates`, each
 * sum starts from what `out` holds. */
void ISA(gemv)(tensor out, const float *const *in, tensor weights, bool accumulates);

/* The same for quantized weights whose rows are whole blocks. The number of outputs is a multiple
 * of QUANTIZED_GEMV_OUTPUTS. */
void ISA(quantized_gemv)(tensor out, const float *const *in, tensor weights, bool accumulates);
