/* The uneven all-to-all. Each expert's rows are a message of their own, which lands in its place.
 */
#include "layers/dispatch.h"

#include <stdlib.h>
#include <string.h>

range experts_held(const mesh *m, int64_t experts)
{
    return range_part(experts, m->ep, group_index(mesh_ep_group(m), m->rank));
}

int64_t most_rows_away(const mesh *m, int64_t experts, int64_t top_k, int64_t tokens)
{
    return m->ep * tokens * min_i64(top_k, experts_held(m, experts).count);
}

moiety_status dispatch_init(dispatch *d, const mesh *m, int64_t experts, moiety_error *err)
{
    *d = (dispatch){mesh_ep_group(m), experts, experts_held(m, experts)};
    const size_t segments = (size_t)(m->ep * d->held.count);
    d->home = calloc((size_t)(experts + d->held.count + m->ep) + segments, sizeof *d->home);
    d->arriving = calloc(segments + 1, sizeof *d->arriving);
    if (!d->home || !d->arriving) return FAIL_MEMORY(err);
    d->away = d->home + experts;
    d->segments = d->away + d->held.count;
    d->tokens = d->segments + segments;
    return MOIETY_OK;
}

void dispatch_free(dispatch *d)
{
    free(d->home);
    free(d->arriving);
}

static void exchange_counts(const mesh *m, dispatch *d, const int32_t *counts, int32_t tokens)
{
    moiety_comm *world = m->world;
    int32_t *mine = &d->tokens[group_index(d->team, m->rank)].count;
    *mine = tokens;
    const size_t bytes = (size_t)d->held.count * sizeof *counts;
    if (d->team.size == 1) {
        memcpy(d->arriving, counts, bytes);
        return;
    }
    for (int peer = 0; peer < d->team.size; peer++) {
        const int rank = group_rank(d->team, peer);
        const range theirs = range_part(d->experts, d->team.size, peer);
        comm_receive(world, rank, d->arriving + peer * d->held.count, bytes);
        comm_send(world, rank, counts + theirs.begin, (size_t)theirs.count * sizeof *counts);
        if (rank == m->rank) continue;
        comm_receive(world, rank, &d->tokens[peer].count, sizeof *mine);
        comm_send(world, rank, mine, sizeof *mine);
    }
    comm_complete(world, "the all-to-all of the experts' counts");
    if (comm_lost(world)) memset(d->arriving, 0, (size_t)d->team.size * bytes);
}

static void lay_out(dispatch *d, const int32_t *counts)
{
    int32_t row = 0;
    for (int64_t e = 0; e < d->experts; row += counts[e++]) d->home[e] = (row_span){row, counts[e]};
    d->home_rows = row;

    row = 0;
    for (int64_t e = 0; e < d->held.count; e++) {
        const int32_t begin = row;
        for (int64_t at = e; at < d->team.size * d->held.count; at += d->held.count) {
            d->segments[at] = (row_span){row, d->arriving[at]};
            row += d->arriving[at];
        }
        d->away[e] = (row_span){begin, row - begin};
    }
    d->away_rows = row;

    d->team_tokens = 0;
    for (int peer = 0; peer < d->team.size; d->team_tokens += d->tokens[peer++].count)
        d->tokens[peer].begin = (int32_t)d->team_tokens;
}

static void post(const mesh *m, bool sends, int rank, tensor t, row_span span)
{
    const size_t bytes = (size_t)(span.count * t.cols) * sizeof(float);
    if (sends)
        mesh_send(m, rank, tensor_row(t, span.begin), bytes);
    else
        mesh_receive(m, rank, tensor_row(t, span.begin), bytes);
}

void dispatch_post_rows(const mesh *m, const dispatch *d, tensor home, tensor away, bool out,
                        int turn, int turns)
{
    const range mine = range_part(d->held.count, turns, turn);
    for (int step = 0; step < d->team.size; step++) {
        const int peer = (group_index(d->team, m->rank) + step) % d->team.size;
        const int rank = group_rank(d->team, peer);
        const range held = range_part(d->experts, d->team.size, peer);
        const range theirs = range_part(held.count, turns, turn);
        for (int64_t e = theirs.begin; e < range_end(theirs); e++)
            post(m, out, rank, home, d->home[held.begin + e]);
        for (int64_t e = mine.begin; e < range_end(mine); e++)
            post(m, !out, rank, away, d->segments[peer * d->held.count + e]);
    }
}

void dispatch_post_tokens(const mesh *m, const dispatch *d, tensor mine, tensor all)
{
    for (int step = 0; step < d->team.size; step++) {
        const int peer = (group_index(d->team, m->rank) + step) % d->team.size;
        post(m, true, group_rank(d->team, peer), mine, (row_span){0, (int32_t)mine.rows});
        post(m, false, group_rank(d->team, peer), all, d->tokens[peer]);
    }
}

static void all_to_all(const context *cx, const dispatch *d, tensor home, tensor away)
{
    if (!cx->dev) return;
    dispatch_post_rows(cx->mesh, d, home, away, true, 0, 1);
    comm_complete(cx->mesh->world, TO_THE_EXPERTS);
}

/* Each row's place among the team's tokens travels as a row of its own. */
static const int32_t *exchange_index(const context *cx, const dispatch *d)
{
    int32_t *away = alloc_integers(cx->keep, d->away_rows);
    const size_t mark = cx->work->used;
    int32_t *home = alloc_integers(cx->work, d->home_rows);
    const int32_t first = d->tokens[group_index(d->team, cx->mesh->rank)].begin;
    COMPUTE(cx, shift_indices, home, d->home_token, d->home_rows, first);
    all_to_all(cx, d, tensor_at((float *)home, d->home_rows, 1),
               tensor_at((float *)away, d->away_rows, 1));
    if (comm_lost(cx->mesh->world)) MOVE(cx, clear, away, (size_t)d->away_rows * sizeof *away);
    cx->work->used = mark;
    return away;
}

void dispatch_count(const context *cx, dispatch *d, const routing *r, const int32_t *counts)
{
    const int64_t tokens = r->gates.rows, top_k = r->gates.cols;
    if (cx->dev) {
        exchange_counts(cx->mesh, d, counts, (int32_t)tokens);
        lay_out(d, counts);
    } else {
        d->home_rows = tokens * top_k;
        d->team_tokens = tokens * d->team.size;
        d->away_rows = cx->plans_for_worst
                           ? most_rows_away(cx->mesh, d->experts, top_k, tokens)
                           : d->home_rows * d->team.size / d->experts * d->held.count;
    }
}

void dispatch_record(const dispatch *d, int32_t *record)
{
    for (int peer = 0; peer < d->team.size; peer++) record[peer] = d->tokens[peer].count;
    memcpy(record + d->team.size, d->arriving,
           (size_t)(d->team.size * d->held.count) * sizeof *record);
}

void dispatch_recall(dispatch *d, const int32_t *counts, const int32_t *record)
{
    for (int peer = 0; peer < d->team.size; peer++) d->tokens[peer].count = record[peer];
    memcpy(d->arriving, record + d->team.size,
           (size_t)(d->team.size * d->held.count) * sizeof *record);
    lay_out(d, counts);
}

void dispatch_index(const context *cx, dispatch *d, const routing *r)
{
    d->home_token = r->token;
    d->away_token =
        sends_each_token_once(d->team.size, r->gates.cols) ? exchange_index(cx, d) : NULL;
}

tensor dispatch_rows(const context *cx, const dispatch *d, tensor home, arena *into)
{
    if (d->team.size == 1) return home;
    const tensor away = alloc_tensor(into, d->away_rows, home.cols);
    all_to_all(cx, d, home, away);
    return away;
}
