/* Splitting a corpus into sequences, and the order in which training reads them.
 *
 * Sequence i of the token stream has the inputs from i * length on, and its targets are shifted by
 * one. After the stream's sequences, each example is one sequence, and so is each image. The order
 * continues epoch after epoch, so a run's position in its data is one integer. */
#pragma once

#include "base/random.h"
#include "base/range.h"
#include "data/batch.h"
#include "data/corpus.h"

typedef struct {
    const corpus *corpus;
    int64_t length; /* the maximum sequence length */
    int64_t packed; /* the number of sequences in the token stream */
    int64_t count;  /* the number of sequences in an epoch */
    bool shuffle;
    random_key key;
} sequence_order;

/* Removes the examples that have no target within their first `length` tokens, and returns how many
 * it removed. */
int64_t drop_examples_without_target(corpus *c, int64_t length);

/* The unshuffled order. With `tail`, the stream's last sequence may be short, so that every id but
 * the first is a target. Without `tail`, a short last sequence is dropped. */
sequence_order order_of(const corpus *c, int64_t length, bool tail);
sequence_order order_shuffled(sequence_order order, uint64_t seed);

/* Fills the batch with the sequences at those positions in the order. If a file has changed, it
 * fails, and leaves a batch of the right shape that has zeros for what could not be read. */
moiety_status order_fill(const sequence_order *order, range positions, batch *b, moiety_error *err);

typedef struct {
    int64_t tokens, targets;
    int64_t cut; /* the number of examples that are truncated to the sequence length */
    int64_t longest;
} order_counts;

order_counts order_size(const sequence_order *order, range positions);
