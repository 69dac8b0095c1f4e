/* A micro-batch on the host: sequences of any lengths, packed end to end with no padding. */
#pragma once

#include "base/error.h"
#include "compute/operations.h"

typedef struct {
    int64_t sequences, tokens;
    int64_t first;              /* the position of its first sequence in the data order */
    int32_t *ids, *sequence_of; /* [tokens] */
    /* [tokens]: each token's index in its sequence, which keys its random numbers */
    int32_t *offsets;

    /* A segment is a sequence, or one document of it. Attention and positions restart there. */
    int64_t segments;
    int32_t *segment_starts; /* [segments + 1] */
    int32_t *positions;      /* [tokens], which batch_fill_positions fills */

    /* In decoding, each sequence continues the tokens in some rows of the mixers' caches. */
    bool decodes;
    row_span *cached;     /* [sequences] */
    int32_t *state_slots; /* [sequences]: where a recurrent mixer has the sequence's state */

    /* For images: [tokens][patch_size], or NULL on a rank that does not embed them. The ids are
     * then the row numbers, and each image has one target. */
    float *patches;

    int64_t scored;                 /* how many of the tokens have a target */
    int32_t *targets, *scored_rows; /* [scored]: the targets, and the rows that predict them */
    int32_t *target_of_row;         /* [tokens]: each row's index in `targets`, or -1 */
} batch;

/* Refuses a micro-batch that does not fit in the host's memory. */
moiety_status batch_check_room(double tokens, int64_t pixels, moiety_error *err);

/* Allocates an empty batch for up to `sequences` and `tokens`, with `pixels` floats for each token.
 * Call batch_free even after a failure. */
moiety_status batch_init(batch *b, int64_t sequences, int64_t tokens, int64_t pixels,
                         moiety_error *err);
void batch_free(batch *b);

void batch_clear(batch *b);

/* Adds a sequence, and returns where the caller puts its ids. */
int32_t *batch_add(batch *b, int64_t length);

/* Like batch_add, for decoding. A batch has either only such sequences, or none. */
int32_t *batch_continue(batch *b, row_span cached, int32_t state_slot, int64_t length);

/* Starts a new segment at `row`, which is inside the last sequence and after its first row. Rows
 * must be given in ascending order. The runner must have been planned with `splits_documents`. */
void batch_start_document(batch *b, int64_t row);

/* Sets each token's position in its segment. */
void batch_fill_positions(batch *b);

/* Gives one row a target. Rows must be given in ascending order. */
void batch_add_target(batch *b, int64_t row, int32_t id);
