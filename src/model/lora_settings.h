/* The `lora` section of a run file. */
#pragma once

#include "base/text.h"

enum { MAX_LORA_RANK = 4096 };

typedef struct {
    int64_t rank, expert_rank;
    double alpha;
    double dropout; /* It must be 0, and setting it overrides an initial adapter's. */
    text_list targets, also_train;
} lora_settings;
