/* The uneven all-to-all. Each expert's rows are a message of their own, which lands in its place.
 */
#include "layers/dispatch.h"

#include <stdlib.h>
#include <string.h>

range experts_held(const mesh *m, int64_t experts)
{
    return range_part(experts, m->ep, group_index(mesh_expert_team(m), m->rank));
}

int64_t most_rows_away(const mesh *m, int64_t experts, int64_t top_k, int64_t tokens)
{
    return m->ep * tokens * min_i64(top_k, experts_held(m, experts).count);
}

moiety_status dispatch_init(dispatch *d, const mesh *m, int64_t experts, moiety_error *err)
{
    *d = (dispatch){mesh_expert_team(m), experts, experts_held(m, experts)};
    const size_t segments = (size_t)(m->ep * d->held.count);
    d->home = calloc((size_t)(experts + d->held.count) + segments, sizeof *d->home);
    d->arriving = calloc(segments, sizeof *d->arriving);
    if (!d->home || !d->arriving) return FAIL_MEMORY(err);
    d->away = d->home + experts;
    d->segments = d->away + d->held.count;
    return MOIETY_OK;
}

void dispatch_free(dispatch *d)
{
    free(d->home);
    free(d->arriving);
}

static void exchange_counts(moiety_comm *world, dispatch *d, const int32_t *counts)
{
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
    }
    comm_complete(world, "the all-to-all of the experts' counts");
    if (comm_lost(world)) memset(d->arriving, 0, (size_t)d->team.size * bytes);
}

void dispatch_count(const context *cx, dispatch *d, const int32_t *counts, int64_t tokens,
                    int64_t top_k)
{
    d->home_rows = tokens * top_k;
    if (!cx->dev) {
        d->away_rows = cx->plans_for_worst
                           ? most_rows_away(cx->mesh, d->experts, top_k, tokens)
                           : d->home_rows * d->team.size / d->experts * d->held.count;
        return;
    }
    int32_t row = 0;
    for (int64_t e = 0; e < d->experts; row += counts[e++]) d->home[e] = (row_span){row, counts[e]};

    exchange_counts(cx->mesh->world, d, counts);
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
}

static void post(moiety_comm *world, bool sends, int rank, tensor t, row_span span)
{
    const size_t bytes = (size_t)(span.count * t.cols) * sizeof(float);
    if (sends)
        comm_send(world, rank, tensor_row(t, span.begin), bytes);
    else
        comm_receive(world, rank, tensor_row(t, span.begin), bytes);
}

static void all_to_all(const context *cx, const dispatch *d, tensor home, tensor away, bool out)
{
    if (!cx->dev) return;
    moiety_comm *world = cx->mesh->world;
    for (int step = 0; step < d->team.size; step++) {
        const int peer = (group_index(d->team, cx->mesh->rank) + step) % d->team.size;
        const int rank = group_rank(d->team, peer);
        const range theirs = range_part(d->experts, d->team.size, peer);
        for (int64_t e = theirs.begin; e < range_end(theirs); e++)
            post(world, out, rank, home, d->home[e]);
        for (int64_t e = 0; e < d->held.count; e++)
            post(world, !out, rank, away, d->segments[peer * d->held.count + e]);
    }
    comm_complete(world, out ? "the all-to-all to the experts" : "the all-to-all from the experts");
}

picked_rows dispatch_out(const context *cx, const dispatch *d, picked_rows home, arena *into)
{
    if (d->team.size == 1) return home;
    const tensor away = take_tensor(into, d->away_rows, home.from.cols);
    const size_t mark = cx->work->used;
    tensor sorted = home.from;
    if (home.index) {
        sorted = take_tensor(cx->work, d->home_rows, home.from.cols);
        COMPUTE(cx, combine, sorted, home.from, home.index, 1, NO_TENSOR);
    }
    all_to_all(cx, d, sorted, away, true);
    cx->work->used = mark;
    return all_rows(away);
}

tensor dispatch_back(const context *cx, const dispatch *d, tensor away)
{
    if (d->team.size == 1) return away;
    const tensor home = take_tensor(cx->work, d->home_rows, away.cols);
    all_to_all(cx, d, home, away, false);
    return home;
}
