/* Micro-batches through the lanes and the stages. */
#include "model/pipeline.h"

#include <string.h>

int64_t pipeline_rounds(const mesh *m, int64_t count, int64_t micro_batch)
{
    return ceil_div(ceil_div(count, micro_batch), mesh_lanes(m));
}

int64_t pipeline_in_flight(const mesh *m, int64_t rounds)
{
    return min_i64(m->pp - mesh_stage(m), rounds);
}

static void fill(const runner *r, pass *p, const sequence_order *order, range all, int64_t round)
{
    const mesh *m = p->cx.mesh;
    const int64_t number = round * mesh_lanes(m) + mesh_lane(m), each = r->limits.sequences;
    const range mine = range_overlap(all, (range){all.begin + number * each, each});
    order_fill(order, mine, &p->batch);
}

/* Lists the messages between this stage and the one `away` from it, if there is such a stage. */
static void post(const pass *p, bool sends, int away, tensor t, int64_t *counts, int64_t experts)
{
    const mesh *m = p->cx.mesh;
    const int stage = mesh_stage(m) + away, rank = mesh_in_stage(m, stage);
    if (stage < 0 || stage >= m->pp) return;
    const size_t bytes = (size_t)(p->batch.tokens * t.cols) * sizeof(float);
    if (sends) {
        mesh_send(m, rank, t.data, bytes);
        comm_send(m->world, rank, counts, (size_t)experts * sizeof *counts);
    } else {
        mesh_receive(m, rank, t.data, bytes);
        comm_receive(m->world, rank, counts, (size_t)experts * sizeof *counts);
    }
}

static loss_totals over_all_ranks(runner *r, loss_totals totals)
{
    for (int64_t i = 0; i < r->limits.in_flight; i++) stack_count_losses(&r->passes[i], &totals);
    comm_sum(r->passes->cx.mesh->world, &totals, sizeof totals, "the all-reduce of losses");
    return totals;
}

/* What one pass sends on and what the next one needs complete together. So two stages that each
 * have something for the other never wait for each other to receive it. */
loss_totals pipeline_train(runner *r, const sequence_order *order, range step,
                           const objective *goal)
{
    static const char what[] = "the exchange between pipeline stages";
    const mesh *m = r->passes->cx.mesh;
    const int64_t rounds = pipeline_rounds(m, step.count, r->limits.sequences);
    const int64_t experts = r->stack.net->catalog.spec.moe.experts;
    const size_t load_bytes =
        (size_t)(r->stack.net->catalog.spec.layers * experts) * sizeof *r->stack.loads;
    memset(r->stack.loads, 0, load_bytes);
    loss_totals totals = {0};
    for (int64_t started = 0, finished = 0; finished < rounds && !comm_lost(m->world);) {
        if (started < rounds && started - finished < r->limits.in_flight) {
            pass *p = &r->passes[started % r->limits.in_flight];
            spend_on(p->cx.dev, ON_THE_REST);
            fill(r, p, order, step, started++);
            post(p, false, -1, p->x, p->counts_so_far, experts);
            comm_complete(m->world, what);
            stack_forward(&r->stack, p, goal, &totals);
            post(p, true, 1, p->y, p->counts_so_far, experts);
        } else {
            pass *p = &r->passes[finished++ % r->limits.in_flight];
            post(p, false, 1, p->d, p->counts, experts);
            comm_complete(m->world, what);
            stack_backward(&r->stack, p, goal, &totals);
            post(p, true, -1, p->d, p->counts, experts);
        }
    }
    comm_complete(m->world, what);
    if (experts)
        comm_sum(m->world, r->stack.loads, load_bytes, "the all-reduce of the experts' loads");
    return over_all_ranks(r, totals);
}

measurement pipeline_measure(runner *r, const sequence_order *order,
                             moiety_progress_callback report, void *user)
{
    static const char what[] = "the exchange between pipeline stages, in validation";
    pass *p = r->passes;
    const mesh *m = p->cx.mesh;
    const int64_t rounds = pipeline_rounds(m, order->count, r->limits.sequences);
    loss_totals totals = {0};
    const int64_t targets = order_size(order, (range){0, order->count}).targets;
    int64_t done = 0;
    for (int64_t round = 0; round < rounds && !comm_lost(m->world); round++) {
        fill(r, p, order, (range){0, order->count}, round);
        post(p, false, -1, p->x, NULL, 0);
        comm_complete(m->world, what);
        stack_measure(&r->stack, p, &totals);
        post(p, true, 1, p->y, NULL, 0);
        comm_complete(m->world, what);
        done += p->batch.scored;
        if (report) report(user, done, targets);
    }
    totals = over_all_ranks(r, totals);
    return (measurement){exact_sum_value(&totals.cross_entropy) / (double)targets,
                         (double)totals.hits / (double)targets};
}
