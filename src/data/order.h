/* Cutting a corpus into sequences, and the order in which they are taken.
 *
 * Sequence i of the stream has the inputs from i * length on, and the targets one further. After
 * those, each example is a sequence, and so is each image. The order is endless, epoch after epoch,
 * so that where a run stands in its data is one integer. */
#pragma once

#include "base/random.h"
#include "base/range.h"
#include "data/batch.h"
#include "data/corpus.h"

typedef struct {
    const corpus *corpus;
    int64_t length; /* of the longest sequence */
    int64_t packed; /* sequences that are cut from the stream */
    int64_t count;  /* all of an epoch */
    bool shuffle;
    random_key key;
} sequence_order;

/* Removes the examples that have no target within a sequence of this length, and returns how many.
 */
int64_t drop_examples_without_target(corpus *c, int64_t length);

/* In turn. With `tail` the stream's last sequence may be short, so that every id but the first is a
 * target; otherwise it is left out. */
sequence_order order_of(const corpus *c, int64_t length, bool tail);
sequence_order order_shuffled(sequence_order order, uint64_t seed);

/* Fills the batch with the sequences at those positions in the order. If a file has changed, it
 * fails, and leaves a batch of the right shape that has zeros for what could not be read. */
moiety_status order_fill(const sequence_order *order, range positions, batch *b, moiety_error *err);

typedef struct {
    int64_t tokens, targets;
    int64_t cut; /* examples that are longer than a sequence, and lose their end */
    int64_t longest;
} order_counts;

order_counts order_size(const sequence_order *order, range positions);
