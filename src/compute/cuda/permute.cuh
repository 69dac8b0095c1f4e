/* Permuting the router's choices into rows for the experts. */
#pragma once

#include "compute/cuda/device.cuh"

namespace on_gpu
{

/* Applies the capacity limit and fills the rest of `r`, from its `choice`, `gates` and `probs`. */
void permute_choices(device *dev, const routing &r, expert_capacity limit);

} // namespace on_gpu
