/* The tests that only a GPU has. */
#pragma once

#include "compute/gpu.h"
#include "trial.h"

void test_one_rank(trial *t);
