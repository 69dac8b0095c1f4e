/* Cutting a stream into sequences, and the order in which they are taken.
 *
 * Sequence i has the inputs from i * length on, and the targets one further. The order is endless,
 * epoch after epoch, so that where a run stands in its data is one integer. */
#pragma once

#include "base/random.h"
#include "data/batch.h"
#include "data/stream.h"

typedef struct {
    const token_stream *stream;
    int64_t length; /* of a sequence */
    int64_t count;  /* of sequences in an epoch */
    bool shuffle;
    random_key key;
} sequence_order;

/* For training: whole sequences only. */
sequence_order order_for_training(const token_stream *stream, int64_t length, bool shuffle,
                                  uint64_t seed);

/* For measuring: in turn, with a shorter last one, so that every id but the first is a target. */
sequence_order order_for_measuring(const token_stream *stream, int64_t length);

/* Fills the batch with `count` sequences from `position` in the order on. */
void order_fill(const sequence_order *order, int64_t position, int64_t count, batch *b);
