/* Chooses which lines of a metrics log to keep when their steps are out of order. */
#pragma once

#include "base/error.h"

enum { OUT_OF_ORDER = -1 };

/* `steps` holds the non-negative step of each line. This keeps a longest increasing subsequence,
 * and sets the other steps to OUT_OF_ORDER. Where a run went back and logged steps again, the later
 * lines are kept. */
moiety_status mark_out_of_order(int32_t *steps, size_t count, moiety_error *err);
