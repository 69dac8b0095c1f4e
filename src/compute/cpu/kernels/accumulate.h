/* Adding one micro-batch's gradient to an accumulator.
 *
 * Threads add disjoint pieces with grad_accum_add, and each reports the largest magnitude that it
 * saw. When all have done so, grad_accum_commit adds that peak to the accumulator's bound. */
#pragma once

#include "compute/cpu/vec/vec.h"

/* Adds `count` values from element `at` on, and returns `peak` raised to their magnitudes. */
vec ISA(grad_accum_add)(grad_accum out, int64_t at, const float *values, int64_t count, vec peak);
void ISA(grad_accum_report_peak)(grad_accum out, vec peak);
void ISA(grad_accum_commit)(grad_accum out);
