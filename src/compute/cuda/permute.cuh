/* Queueing the router's choices, and sorting those that are admitted into rows. */
#pragma once

#include "compute/cuda/device.cuh"

namespace on_gpu
{

/* Fills the routing's places, tokens, row gates and counts, from its other results. */
void permute_choices(device *dev, const routing &r, expert_capacity limit);

} // namespace on_gpu
