/* Turning the router's choices into rows for the experts. */
#pragma once

#include "compute/cpu/vec/vec.h"
#include "compute/operations.h"

/* From `choice`, `gates` and `probs`, fills the rest of `r`. */
void ISA(permute_choices)(const routing *r, expert_capacity limit);
