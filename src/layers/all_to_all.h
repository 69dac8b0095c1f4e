/* The MoE layer's uneven all-to-all: rows go to the ranks of their experts, and results come back.
 *
 * Every function is collective over the expert-parallel group, also on a rank that has no rows.
 * With ep = 1 nothing is sent or copied. */
#pragma once

#include "layers/dispatcher.h"

/* Sends each row's token index, if tokens are all-gathered. Call it before all_to_all_begin. */
void dispatch_token_index(const context *cx, token_dispatcher *d, const routing *r);

/* Sends a few values for each row, such as its gate, to the row's expert, and waits for them.
 * Returns the received values, which are allocated from `cx->activations`. */
tensor dispatch_blocking(const context *cx, const token_dispatcher *d, tensor send);

enum { MAX_RETURNED_TENSORS = 2 };

/* The state of a dispatch and its combine, the all-to-alls to and from the experts. From
 * all_to_all_begin until all_to_all_finish, no other message may be sent or received, and the
 * buffers must not be freed. */
typedef struct {
    const context *cx;
    const token_dispatcher *dispatcher;
    bool communicates, overlaps;
    size_t tickets[MAX_CHUNKS];
    struct {
        tensor computed, returned;
    } results[MAX_RETURNED_TENSORS];
    int result_count;
} all_to_all;

/* Starts sending x, which has a row for each token. Returns the rows that the local experts will
 * read, allocated from the arena `into`. */
indexed_rows all_to_all_begin(all_to_all *a, const context *cx, const token_dispatcher *d, tensor x,
                              arena *into);

/* Registers a tensor in which the local experts compute a result for each received row. Returns the
 * tensor that will have the result for each sent row after all_to_all_finish. */
tensor all_to_all_add_result(all_to_all *a, tensor computed);

/* Waits until a chunk's rows have arrived. */
void all_to_all_wait(const all_to_all *a, int chunk);

/* Starts sending a chunk's results back, and does not wait. */
void all_to_all_send_results(const all_to_all *a, int chunk);

/* Waits until all results have arrived. */
void all_to_all_finish(const all_to_all *a);
