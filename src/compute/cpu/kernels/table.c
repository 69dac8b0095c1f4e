/* One instruction set's table of operations. */
#include "compute/cpu/kernels/kernels.h"

const operations ISA(cpu_operations) = {
    .linear = ISA(linear),
    .linear_backward = ISA(linear_backward),
    .linear_gradient = ISA(linear_gradient),
    .embed = ISA(embed),
    .embed_gradient = ISA(embed_gradient),
    .rms_norm = ISA(rms_norm),
    .rms_norm_backward = ISA(rms_norm_backward),
    .sum_rows = ISA(sum_rows),
    .rotate = ISA(rotate),
    .attention = ISA(attention),
    .attention_backward = ISA(attention_backward),
    .route = ISA(route),
    .route_backward = ISA(route_backward),
    .combine = ISA(combine),
    .shift_indices = ISA(shift_indices),
    .swiglu = ISA(swiglu),
    .swiglu_backward = ISA(swiglu_backward),
    .cross_entropy = ISA(cross_entropy),
    .fill_normal = ISA(fill_normal),
    .add_sums = ISA(add_sums),
    .sum_squares = ISA(sum_squares),
    .adamw = ISA(adamw),
    .sgd = ISA(sgd),
    .average = ISA(average),
};
