/* Permuting the router's choices into rows for the experts. */
#pragma once

#include "compute/cpu/vec/vec.h"
#include "compute/operations.h"

/* Applies the capacity limit and fills the rest of `r`, from its `choice`, `gates` and `probs`. */
void ISA(permute_choices)(const routing *r, expert_capacity limit);
