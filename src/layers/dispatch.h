/* Carrying rows to the ranks that hold their experts, and back: the uneven all-to-all.
 *
 * At *home* a micro-batch's rows are sorted by expert and then by token. *Away*, on the rank of
 * their expert, they are sorted by expert, then by the rank that they came from, then by token.
 * Where one rank holds all the experts the two are the same, and nothing is copied.
 *
 * A token makes k rows that are all alike on the way out. In a team of at most k ranks it is less
 * traffic to send each token once to each rank, which then picks its rows by an index. */
#pragma once

#include "base/range.h"
#include "layers/context.h"

#define TO_THE_EXPERTS "the all-to-all to the experts"
#define FROM_THE_EXPERTS "the all-to-all from the experts"

/* Where one micro-batch's rows go, and which come here. Its arrays are on the host. */
typedef struct {
    group team;
    int64_t experts;
    range held; /* the experts on this rank */
    int64_t home_rows, away_rows;
    row_span *home;     /* [experts] */
    row_span *away;     /* [held] */
    row_span *segments; /* [team][held]: the part of `away` that each rank sent */
    int32_t *arriving;  /* [team][held] */
    row_span *tokens;   /* [team]: each rank's among all of the team's */
    int64_t team_tokens;
    const int32_t *home_token, *away_token; /* on the device: each row's token; NULL: not needed */
} dispatch;

static inline bool sends_each_token_once(int64_t ep, int64_t top_k)
{
    return ep > 1 && ep <= top_k;
}

/* The experts that a rank holds. */
range experts_held(const mesh *m, int64_t experts);

/* The most rows that can come to a rank when each of its team routes `tokens`. */
int64_t most_rows_away(const mesh *m, int64_t experts, int64_t top_k, int64_t tokens);

/* Free it even after a failure. */
moiety_status dispatch_init(dispatch *d, const mesh *m, int64_t experts, moiety_error *err);
void dispatch_free(dispatch *d);

/* What dispatch_count learned from the team, as ep * (1 + held) integers; and back. */
void dispatch_record(const dispatch *d, int32_t *record);
void dispatch_recall(dispatch *d, const int32_t *counts, const int32_t *record);

/* All of these are collective over the team, also on a rank that has no rows. */

/* Learns what will arrive, from each rank's routing and its `counts` of rows for each expert. */
void dispatch_count(const context *cx, dispatch *d, const routing *r, const int32_t *counts);

/* And then which token each row is of. */
void dispatch_index(const context *cx, dispatch *d, const routing *r);

/* From home to away, into memory taken from `into`. */
tensor dispatch_rows(const context *cx, const dispatch *d, tensor home, arena *into);

/* These only list messages: those of one turn's rows, out or back; and of all the team's tokens. */
void dispatch_post_rows(const mesh *m, const dispatch *d, tensor home, tensor away, bool out,
                        int turn, int turns);
void dispatch_post_tokens(const mesh *m, const dispatch *d, tensor mine, tensor all);
