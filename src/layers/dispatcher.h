/* The token dispatcher: which rows this rank sends to each rank, and which rows it receives. A
 * row is one token for one expert. all_to_all.h moves the rows.
 *
 * On the sending rank, rows are sorted by expert and then by token. On the receiving rank they are
 * sorted by local expert, then by source rank, then by token. With ep = 1 both orders are the same.
 *
 * If the transport can move messages during computation, the local experts are cut into chunks, so
 * that the all-to-all of one chunk overlaps the computation of another. */
#pragma once

#include "layers/linear.h"

enum { MAX_CHUNKS = 4 };

/* What each rank tells the others of its group, along with the counts. */
typedef struct {
    int32_t tokens;
    int32_t row_type; /* the dtype of the rows that it sends and expects */
} sender_info;

/* One micro-batch's send and receive layouts. Arrays are on the host unless marked. */
typedef struct {
    group ep_group;
    int64_t experts;
    range local_experts;
    int chunks; /* the same on all ranks of the group */
    int64_t send_rows, recv_rows;
    row_span *send_spans;  /* [experts] */
    row_span *recv_spans;  /* [local experts] */
    int32_t *recv_counts;  /* [ep][local experts] */
    row_span *segments;    /* expert_chunk.segments of all chunks, concatenated */
    row_span *token_spans; /* [ep]: each rank's tokens among all of the group's */
    int64_t group_tokens;
    sender_info *senders;       /* [ep] */
    const int32_t *send_tokens; /* device, [send_rows]: each row's token */
    const int32_t *recv_tokens; /* device, [recv_rows]; NULL unless tokens are all-gathered */
} token_dispatcher;

/* A token's top_k rows are copies of one vector. So with ep <= top_k it takes less traffic to
 * all-gather the tokens, and to let the experts read their rows through an index. */
static inline bool all_gathers_tokens(int64_t ep, int64_t top_k)
{
    return ep > 1 && ep <= top_k;
}

/* Returns the experts that this rank holds. */
range local_experts(const mesh *m, int64_t experts);

/* Returns the most rows that a rank can receive when each rank of its group routes `tokens`. */
int64_t max_recv_rows(const mesh *m, int64_t experts, int64_t top_k, int64_t tokens);

/* Call dispatcher_free even after a failure. */
moiety_status dispatcher_init(token_dispatcher *d, const mesh *m, int64_t experts,
                              moiety_error *err);
void dispatcher_free(token_dispatcher *d);

/* Collective over the expert-parallel group: exchanges `counts`, this rank's number of rows for
 * each expert, and lays out the rows on both sides. */
void dispatcher_exchange_counts(const context *cx, token_dispatcher *d, const routing *r,
                                const int32_t *counts);

/* Save and restore the exchanged counts, which are ep * (1 + local experts) integers. */
void dispatcher_save_counts(const token_dispatcher *d, int32_t *saved);
void dispatcher_restore_counts(token_dispatcher *d, const int32_t *counts, const int32_t *saved);

/* Returns the experts and the received rows of a chunk. */
expert_chunk dispatcher_chunk(const token_dispatcher *d, int chunk);
