/* Balancing without a loss: each expert's selection bias moves against its load. */
#pragma once

#include "parallel/flat_buffer.h"

/* Adds `rate` to the bias of each expert that had fewer choices than its layer's mean, and takes it
 * from each that had more. `loads` [layers][experts] are those of a whole step. Every rank changes
 * what it keeps, with no message. Frozen biases stay. */
void update_expert_biases(const flat_buffer *weights, const int64_t *loads, double rate);

/* The same for a slice of one layer's. */
void update_expert_bias(device *dev, slice bias, const int64_t *loads, int64_t experts, float rate);

/* Whether that would move anything. */
bool has_expert_bias_to_update(const param_table *c);
