/* Numbering the blocks of rows in sequences of any lengths, so that attention's number of tasks
 * follows the number of rows, and not the longest sequence times the number of sequences.
 *
 * Sequence s takes the slots from starts[s] / block_rows + s on. That gives it a slot for each of
 * its blocks and at most one more, and a slot's sequence is found by bisection, without a table. */
#pragma once

#include "base/integer.h"

typedef struct {
    const int32_t *starts; /* [sequences + 1], beginning with 0 */
    int64_t sequences, block_rows;
} block_slots;

/* With `sequence` equal to the number of sequences, this is the number of slots. */
HOST_DEVICE int64_t first_slot(block_slots s, int64_t sequence)
{
    return s.starts[sequence] / s.block_rows + sequence;
}

HOST_DEVICE int64_t sequence_of_slot(block_slots s, int64_t slot)
{
    int64_t low = 0;
    for (int64_t above = s.sequences; above - low > 1;) {
        const int64_t middle = (low + above) / 2;
        if (first_slot(s, middle) <= slot)
            low = middle;
        else
            above = middle;
    }
    return low;
}

/* Returns the first of the longest sequences. Its tasks take longest, so they should start first.
 */
static inline int64_t longest_sequence(const int32_t *starts, int64_t sequences)
{
    int64_t longest = 0;
    for (int64_t s = 1; s < sequences; s++) {
        if (starts[s + 1] - starts[s] > starts[longest + 1] - starts[longest]) longest = s;
    }
    return longest;
}
