/* Builds the `block` for a call from PyTorch. Its weights are views of PyTorch's tensors. */
#pragma once

#include "model/block.h"
#include "native.h"

/* Returns the length of the `weights` array that describe_layer needs. */
size_t layer_weight_count(int64_t local_experts);

/* Returns the call's block, which points into `weights`. For an MoE layer that is not part of a
 * block, only the FFN is set. */
block describe_layer(const py_layer *call, int64_t local_experts, weight *weights);
