/* Choosing the lines of a log to believe when their steps are out of order. */
#pragma once

#include "base/error.h"

enum { OUT_OF_ORDER = -1 };

/* `steps` has the step of each line, none of them negative. Keeps the most lines whose steps rise,
 * and sets the others' to OUT_OF_ORDER. Where a run went back and wrote steps again, the later
 * lines are kept. */
moiety_status mark_out_of_order(int32_t *steps, size_t count, moiety_error *err);
