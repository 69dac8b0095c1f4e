/* The CPU's operations. This folder is compiled once for each instruction set, and ISA() keeps the
 * copies apart. compute/operations.h says what each one does. */
#pragma once

#include "base/integer.h"
#include "compute/cpu/parallel_for.h"
#include "compute/cpu/vec/vec.h"

#define DECLARE_KERNEL(entry) __typeof__(*(operations){0}.entry) ISA(entry);
EACH_OPERATION(DECLARE_KERNEL)
