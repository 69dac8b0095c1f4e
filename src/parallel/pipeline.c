/* Micro-batches through the lanes and the stages. */
#include "parallel/pipeline.h"

#include <string.h>

int64_t pipeline_rounds(const mesh *m, int64_t count, int64_t micro_batch)
{
    return ceil_div(ceil_div(count, micro_batch), mesh_dense_dp_size(m));
}

int64_t pipeline_in_flight(const mesh *m, int64_t rounds)
{
    return min_i64(m->pp - mesh_stage(m), rounds);
}

/* What a stage tells its neighbour with each micro-batch. Only the first stage ends a cancelled
 * step early, so that all stages run the same number of rounds. */
enum { GOING_ON, CANCEL_REQUESTED, LAST_ROUND };

/* One step or validation on its way through this rank. */
typedef struct {
    runner *runner;
    const sequence_order *order;
    range positions;
    const char *what;
    int64_t rounds;
    int64_t sent, received; /* news, which must stay here while its messages are listed */
} schedule_state;

static schedule_state start(runner *r, const sequence_order *order, range positions,
                            const char *what)
{
    r->data_status = MOIETY_OK;
    r->passes->cx.dev->cancelled = &r->cancel.requested;
    return (schedule_state){
        .runner = r,
        .order = order,
        .positions = positions,
        .what = what,
        .rounds = pipeline_rounds(r->passes->cx.mesh, positions.count, r->limits.sequences)};
}

static void fill(const schedule_state *s, pass *p, int64_t round)
{
    runner *r = s->runner;
    const mesh *m = p->cx.mesh;
    const int64_t number = round * mesh_dense_dp_size(m) + mesh_dense_dp_rank(m),
                  each = r->limits.sequences;
    const range all = s->positions;
    const range mine = range_overlap(all, (range){all.begin + number * each, each});
    const moiety_status status = order_fill(s->order, mine, &p->batch, &r->data_error);
    if (!status) return;
    r->data_status = status;
    r->cancel.requested = true;
}

/* Lists the messages between this stage and the one `away` from it, if there is such a stage. */
static void post(schedule_state *s, const pass *p, bool sends, int away, tensor t, int64_t *counts)
{
    const mesh *m = p->cx.mesh;
    const int stage = mesh_stage(m) + away, rank = mesh_rank_at_stage(m, stage);
    if (stage < 0 || stage >= m->pp) return;
    const size_t bytes = (size_t)(p->batch.tokens * t.cols) * sizeof(float);
    const size_t experts = counts ? (size_t)s->runner->stack.net->param_table.spec.moe.experts : 0;
    if (sends) {
        mesh_send(m, rank, t.data, bytes);
        comm_send(m->world, rank, counts, experts * sizeof *counts);
        comm_send(m->world, rank, &s->sent, sizeof s->sent);
    } else {
        mesh_receive(m, rank, t.data, bytes);
        comm_receive(m->world, rank, counts, experts * sizeof *counts);
        comm_receive(m->world, rank, &s->received, sizeof s->received);
    }
}

/* Waits for a pass's input from the stage that is `away`, and for the last pass's output. */
static void receive(schedule_state *s, const pass *p, int away, tensor t, int64_t *counts)
{
    s->received = GOING_ON;
    post(s, p, false, away, t, counts);
    comm_complete(p->cx.mesh->world, s->what);
    if (s->received != GOING_ON) s->runner->cancel.requested = true;
}

static int64_t own_news(const schedule_state *s)
{
    const cancellation *c = &s->runner->cancel;
    return c->agreed || c->requested ? CANCEL_REQUESTED : GOING_ON;
}

static void send_forward(schedule_state *s, const pass *p, int64_t round, int64_t *counts)
{
    const bool is_last =
        mesh_is_first_stage(p->cx.mesh) ? s->runner->cancel.agreed : s->received == LAST_ROUND;
    if (is_last) s->rounds = round + 1;
    s->sent = is_last ? LAST_ROUND : own_news(s);
    post(s, p, true, 1, p->y, counts);
}

/* The request is read after the last operation that could have seen it. */
static loss_totals finish(const schedule_state *s, loss_totals totals)
{
    runner *r = s->runner;
    moiety_comm *world = r->passes->cx.mesh->world;
    comm_complete(world, s->what);
    for (int64_t i = 0; i < r->limits.in_flight; i++) stack_count_losses(&r->passes[i], &totals);
    r->passes->cx.dev->cancelled = NULL;
    r->cancel.agreed = false;
    struct {
        loss_totals totals;
        int64_t requests;
    } all = {totals, atomic_exchange(&r->cancel.requested, false)};
    comm_sum(world, &all, sizeof all, "the all-reduce of losses");
    r->was_cancelled = all.requests > 0;
    return all.totals;
}

/* What one pass sends on and what the next one needs complete together. So two stages that each
 * have something for the other never wait for each other to receive it. */
loss_totals pipeline_train(runner *r, const sequence_order *order, range step,
                           const objective *goal)
{
    schedule_state s = start(r, order, step, "the exchange between pipeline stages");
    const mesh *m = r->passes->cx.mesh;
    const model_spec *spec = &r->stack.net->param_table.spec;
    const size_t load_bytes = (size_t)(spec->layers * spec->moe.experts) * sizeof *r->stack.loads;
    memset(r->stack.loads, 0, load_bytes);
    loss_totals totals = {0};
    for (int64_t started = 0, finished = 0; finished < s.rounds && !comm_lost(m->world);) {
        if (started < s.rounds && started - finished < r->limits.in_flight) {
            pass *p = &r->passes[started % r->limits.in_flight];
            profile_section(p->cx.dev, SECTION_OTHER);
            fill(&s, p, started);
            receive(&s, p, -1, p->x, p->counts_so_far);
            stack_forward(&r->stack, p, goal, &totals);
            send_forward(&s, p, started++, p->counts_so_far);
        } else {
            pass *p = &r->passes[finished++ % r->limits.in_flight];
            receive(&s, p, 1, p->d, p->counts);
            stack_backward(&r->stack, p, goal, &totals);
            s.sent = own_news(&s);
            post(&s, p, true, -1, p->d, p->counts);
        }
    }
    totals = finish(&s, totals);
    if (load_bytes)
        comm_sum(m->world, r->stack.loads, load_bytes, "the all-reduce of the experts' loads");
    return totals;
}

eval_result pipeline_evaluate(runner *r, const sequence_order *order,
                              moiety_progress_callback report, void *user)
{
    const range all = {0, order->count};
    schedule_state s = start(r, order, all, "the exchange between pipeline stages, in validation");
    pass *p = r->passes;
    const mesh *m = p->cx.mesh;
    loss_totals totals = {0};
    const int64_t targets = order_size(order, all).targets;
    int64_t done = 0;
    for (int64_t round = 0; round < s.rounds && !comm_lost(m->world); round++) {
        fill(&s, p, round);
        receive(&s, p, -1, p->x, NULL);
        stack_measure(&r->stack, p, &totals);
        send_forward(&s, p, round, NULL);
        comm_complete(m->world, s.what);
        done += p->batch.scored;
        if (report) report(user, done, targets);
    }
    totals = finish(&s, totals);
    return (eval_result){exact_sum_value(&totals.cross_entropy) / (double)targets,
                         (double)totals.hits / (double)targets};
}
