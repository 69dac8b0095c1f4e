/* The description of a model: all that its mathematics depends on, as plain data. */
#pragma once

#include "layers/attention.h"
#include "layers/moe.h"
#include "model/family.h"

enum { MAX_END_IDS = 16 };

typedef struct {
    const family *family;
    int64_t vocab, width, layers;
    attention_spec attention;
    moe_spec moe;
    double norm_eps, rope_theta;
    bool tied;      /* the head is the embedding */
    int64_t pad_id; /* its embedding starts at zero and learns nothing from look-ups; or -1 */
    double init_deviation;
    int64_t end_ids[MAX_END_IDS]; /* generating stops at any of these */
    int end_count;
} model_spec;
