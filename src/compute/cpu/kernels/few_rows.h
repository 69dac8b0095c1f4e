/* x W^T for so few rows that reading W is all the work, as in generating. */
#pragma once

#include "compute/cpu/vec/vec.h"

enum { FEW_ROWS = 4 };

/* out[i][j] = in[i] . weights[j], with the bits of a strip. `out` has at most FEW_ROWS rows. */
void ISA(multiply_few_rows)(tensor out, const float *const *in, const float *const *weights,
                            int64_t depth);
