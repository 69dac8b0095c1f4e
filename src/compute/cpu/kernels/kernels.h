/* Declares the CPU's operations, which compute/operations.h describes. This folder is compiled once
 * for each instruction set, and ISA() gives each copy of a function its own name. */
#pragma once

#include "base/integer.h"
#include "compute/cpu/parallel_for.h"
#include "compute/cpu/vec/vec.h"

#define DECLARE_KERNEL(entry) __typeof__(*(operations){0}.entry) ISA(entry);
EACH_OPERATION(DECLARE_KERNEL)
