/* Describing a PyTorch layer to the engine, with weights that lie in PyTorch's tensors. */
#pragma once

#include "model/block.h"
#include "native.h"

/* Returns the number of `weight`s that describe_layer needs. */
size_t layer_weight_count(int64_t local_experts);

/* Returns the call's block, whose weights are in `weights`. For an MoE layer with no block around
 * it, only the FFN is set. */
block describe_layer(const py_layer *call, int64_t local_experts, weight *weights);
