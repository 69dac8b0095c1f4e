/* The CPU's operations. This folder is compiled once for each instruction set, and ISA() keeps the
 * copies apart. compute/operations.h says what each one does. */
#pragma once

#include "base/integer.h"
#include "compute/cpu/team.h"
#include "compute/cpu/vec/vec.h"

void ISA(linear)(device *dev, tensor y, picked_rows x, matrices w, tensor add);
void ISA(linear_backward)(device *dev, tensor dx, picked_rows dy, matrices w);
void ISA(linear_gradient)(device *dev, matrices w, picked_rows dy, picked_rows x,
                          gradient_carry carry);
void ISA(bias_gradient)(device *dev, matrices w, picked_rows dy);

void ISA(embed)(device *dev, tensor y, tensor table, const int32_t *ids);
void ISA(embed_gradient)(device *dev, const weight *table, tensor dy, const int32_t *ids,
                         int32_t skip, int32_t *work);

void ISA(rms_norm)(device *dev, tensor y, float *scale, tensor x, tensor gain, float eps);
void ISA(rms_norm_backward)(device *dev, tensor dx, tensor gain_parts, tensor dy, tensor x,
                            const float *scale, tensor gain, tensor add);
void ISA(layer_norm)(device *dev, tensor y, float *stats, tensor x, tensor gain, tensor bias,
                     float eps);
void ISA(layer_norm_backward)(device *dev, tensor dx, tensor parts, tensor dy, tensor x,
                              const float *stats, tensor gain, tensor add);
void ISA(sum_rows)(device *dev, sink out, tensor x);
void ISA(scale)(device *dev, tensor y, tensor x, float factor, tensor add);
void ISA(disturb)(device *dev, disturbance kind, tensor y, tensor x, float size, row_keys keys);
void ISA(choice_keys)(device *dev, random_key *made, const routing *r, row_keys keys);

void ISA(rotate)(device *dev, tensor x, int64_t head_dim, tensor angles, const int32_t *positions,
                 bool reverse);
void ISA(attention)(device *dev, const attention_problem *p);
void ISA(attention_backward)(device *dev, const attention_problem *p, tensor dout, tensor dq,
                             tensor dk, tensor dv);

void ISA(route)(device *dev, const routing *r, admission limit);
void ISA(route_backward)(device *dev, tensor dlogits, const routing *r, const float *drow_gate,
                         const float *pressure);
void ISA(z_loss)(device *dev, float *losses, tensor dlogits, tensor logits, float scale);
void ISA(direction)(device *dev, tensor y, tensor x, const float *log_length);
void ISA(direction_backward)(device *dev, tensor dx, float *dlog_length, tensor dy, tensor x,
                             const float *log_length);
void ISA(combine)(device *dev, tensor y, tensor rows, const int32_t *place, int64_t k, tensor add);
void ISA(shift_indices)(device *dev, int32_t *to, const int32_t *from, int64_t count, int32_t by);

void ISA(activate)(device *dev, activation kind, tensor hidden, tensor pre, const float *gate);
void ISA(activate_backward)(device *dev, activation kind, tensor dpre, float *dgate, tensor hidden,
                            tensor pre, const float *gate);

void ISA(cross_entropy)(device *dev, float *losses, int32_t *hits, tensor logits,
                        const int32_t *targets, float scale);

void ISA(fill_normal)(device *dev, float *out, int64_t count, random_key key, int64_t first,
                      double deviation);
void ISA(add_sums)(device *dev, gradient_sums to, gradient_sums from, int64_t count);
void ISA(sum_squares)(device *dev, exact_sum *total, gradient_sums sums, int64_t count);
void ISA(adamw)(device *dev, update_range range, const adamw_rule *rule);
void ISA(sgd)(device *dev, update_range range, const sgd_rule *rule);
void ISA(average)(device *dev, float *average, const float *value, int64_t count, float share);
