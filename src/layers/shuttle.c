/* Rows on their way while the experts work. */
#include "layers/shuttle.h"

static void needs(pacer *self, int turn)
{
    const shuttle *s = (shuttle *)self;
    if (s->overlaps)
        comm_await(s->cx->mesh->world, s->tickets[turn], TO_THE_EXPERTS);
    else if (s->travels)
        comm_complete(s->cx->mesh->world, TO_THE_EXPERTS);
}

static void has_done(pacer *self, int turn)
{
    const shuttle *s = (shuttle *)self;
    const mesh *m = s->cx->mesh;
    for (int i = 0; s->travels && i < s->result_count; i++)
        dispatch_post_rows(m, s->d, s->results[i].home, s->results[i].away, false, turn,
                           self->turns);
    if (s->overlaps) comm_start(m->world, FROM_THE_EXPERTS);
}

indexed_rows shuttle_open(shuttle *s, const context *cx, const dispatch *d, tensor x, arena *into)
{
    const mesh *m = cx->mesh;
    *s = (shuttle){{1, needs, has_done}, cx, d, cx->dev && d->team.size > 1};
    if (d->team.size == 1) return (indexed_rows){x, d->home_token};
    s->overlaps = s->travels && comm_overlaps(m->world, m->tensors);
    if (s->overlaps) s->pace.turns = (int)min_i64(MAX_TURNS, d->experts / d->team.size);

    const bool once = d->away_token;
    const tensor away = alloc_tensor(into, once ? d->team_tokens : d->away_rows, x.cols);
    const tensor sorted = once ? NO_TENSOR : alloc_tensor(cx->work, d->home_rows, x.cols);
    if (!once) COMPUTE(cx, combine, sorted, x, d->home_token, 1, NO_TENSOR);
    if (once && s->travels) dispatch_post_tokens(m, d, x, away);
    for (int turn = 0; s->travels && turn < s->pace.turns; turn++) {
        if (!once) dispatch_post_rows(m, d, sorted, away, true, turn, s->pace.turns);
        if (s->overlaps) s->tickets[turn] = comm_start(m->world, TO_THE_EXPERTS);
    }
    return (indexed_rows){away, d->away_token};
}

tensor shuttle_expect(shuttle *s, tensor away)
{
    if (s->d->team.size == 1) return away;
    s->results[s->result_count].away = away;
    return s->results[s->result_count++].home =
               alloc_tensor(s->cx->work, s->d->home_rows, away.cols);
}

void shuttle_close(shuttle *s)
{
    if (s->travels) comm_complete(s->cx->mesh->world, FROM_THE_EXPERTS);
}
