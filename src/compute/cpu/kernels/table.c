/* One instruction set's table of operations. */
#include "compute/cpu/kernels/kernels.h"

#define LISTED(entry) ISA(entry),
const operations ISA(cpu_operations) = {EACH_OPERATION(LISTED)};
