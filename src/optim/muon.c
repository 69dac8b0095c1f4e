/* Muon's step: the momentum, the exchange with each tensor's owner, and the update. */
#include "optim/muon.h"

#include <math.h>
#include <stdlib.h>

/* ---- Setting up ---- */

/* One step in one group. */
typedef struct {
    const muon *muon;
    const muon_schedule *schedule;
    const flat_buffer *momentum;
    const muon_rule *rule;
    device *dev;
    float *held;  /* this rank's elements of a round's tensors, ordered by owner */
    float *owned; /* the round's tensors that this rank owns, ordered by holder */
    arena scratch;
} group_step;

static void alloc_round_buffers(group_step *g, const muon_schedule *s)
{
    g->held = arena_alloc(&g->scratch, (size_t)s->held_elements * sizeof(float));
    g->owned = arena_alloc(&g->scratch, (size_t)s->owned_elements * sizeof(float));
}

static moiety_status make_schedules(muon_schedule *schedules, muon_cost *cost, const shard_plan *p,
                                    bool gpu, moiety_error *err)
{
    *cost = (muon_cost){0};
    for (int i = 0; i < MUON_GROUPS; i++) {
        muon_schedule *s = &schedules[i];
        const moiety_status status = muon_schedule_init(s, p, i == MUON_EXPERTS, gpu, err);
        if (status) return status;
        group_step dry = {0};
        alloc_round_buffers(&dry, s);
        cost->scratch_bytes =
            fmax(cost->scratch_bytes, (double)(dry.scratch.peak + s->scratch_bytes));
        cost->multiply_adds += s->multiply_adds;
        cost->sent_bytes[i] = s->sent_bytes;
    }
    return MOIETY_OK;
}

moiety_status muon_plan(muon_cost *cost, const shard_plan *p, bool gpu, moiety_error *err)
{
    muon m = {0};
    const moiety_status status = make_schedules(m.schedules, cost, p, gpu, err);
    muon_free(&m);
    return status;
}

moiety_status muon_init(muon *m, const zero_state *z, bool gpu, moiety_error *err)
{
    const size_t members = (size_t)mesh_dense_dp_size(&z->plan->mesh);
    *m = (muon){.zero = z,
                .gpu = gpu,
                .held_parts = calloc(members, sizeof(range)),
                .owned_parts = calloc(members, sizeof(range)),
                .next_input = calloc(members, sizeof(int64_t)),
                .next_output = calloc(members, sizeof(int64_t))};
    if (!m->held_parts || !m->owned_parts || !m->next_input || !m->next_output)
        return FAIL_MEMORY(err);
    muon_cost cost;
    const moiety_status status = make_schedules(m->schedules, &cost, z->plan, gpu, err);
    return status
               ? status
               : device_buffer_allocate(&m->scratch, z->grads.dev, (size_t)cost.scratch_bytes, err);
}

void muon_free(muon *m)
{
    for (int i = 0; i < MUON_GROUPS; i++) muon_schedule_free(&m->schedules[i]);
    device_buffer_free(&m->scratch);
    free(m->held_parts);
    free(m->owned_parts);
    free(m->next_input);
    free(m->next_output);
    *m = (muon){0};
}

/* ---- This rank's elements of a tensor ---- */

/* Advances their momentum, and writes their Nesterov direction. Returns how many they are. */
static int64_t write_direction(const group_step *g, int64_t index, float *direction)
{
    const zero_state *z = g->muon->zero;
    const slice momentum = flat_buffer_slice(g->momentum, index, OWNED);
    if (momentum.count == 0) return 0;
    const nesterov_rule rule = {
        .grad_scale = (float)ldexp(g->rule->grad_scale, z->model->weights[index].grad.shift),
        .momentum = (float)g->rule->momentum,
        .one_minus_momentum = (float)(1 - g->rule->momentum)};
    const grad_buffer grads =
        zero_grads(z, bucket_of(z->plan, index), z->plan->locations[index].offset + momentum.begin);
    g->dev->ops->nesterov(
        g->dev, (update_range){direction, momentum.data, .sums = grads, .count = momentum.count},
        &rule);
    return momentum.count;
}

/* Decays their weights, and adds their update. Returns how many they are. */
static int64_t add_update(const group_step *g, int64_t index, float *update)
{
    const slice weights = flat_buffer_slice(&g->muon->zero->weights, index, OWNED);
    const float decay = (float)(1 - g->rule->lr * g->rule->weight_decay);
    /* A CPU divides the rows among its threads. */
    for (int64_t done = 0; done < weights.count;) {
        const int64_t cols = min_i64(weights.count - done, SUMS_BLOCK);
        const int64_t rows = (weights.count - done) / cols;
        const tensor value = tensor_at((float *)weights.data + done, rows, cols);
        g->dev->ops->scale(g->dev, value, value, decay, tensor_at(update + done, rows, cols));
        done += rows * cols;
    }
    return weights.count;
}

/* ---- Whole tensors ---- */

/* Copies a split tensor from its holders' parts of `owned`, or with `reverse` back to them. */
static void copy_split(const group_step *g, int64_t index, float *whole, bool reverse)
{
    const shard_plan *p = g->schedule->plan;
    int64_t *next = reverse ? g->muon->next_output : g->muon->next_input;
    const range holders = holders_of(p, index);
    for (int64_t i = holders.begin; i < range_end(holders); i++) {
        const range held = elements_held(p, index, i);
        const tensor inside = tensor_at(whole + held.begin, 1, held.count),
                     outside = tensor_at(g->owned + next[i], 1, held.count);
        g->dev->memory->copy(g->dev, reverse ? outside : inside, reverse ? inside : outside);
        next[i] += held.count;
    }
}

/* Returns how many of the first of `left` tensors form a batch. */
static int batch_size(const group_step *g, const muon_tensor *tensors, int64_t left,
                      muon_shape shape)
{
    const int64_t limit = min_i64(left, newton_schulz_batch_limit(shape, g->muon->gpu));
    int count = 1;
    for (; count < limit; count++) {
        const muon_shape next = muon_shape_of(g->schedule->plan->params, tensors[count].index);
        if (memcmp(&next, &shape, sizeof shape) != 0) break;
    }
    return count;
}

/* Takes the whole step of local tensors. Of split tensors, it replaces the directions in `owned` by
 * the updates. */
static void orthogonalize_tensors(const group_step *g, const muon_tensor *tensors, int64_t total,
                                  bool are_split)
{
    for (const muon_tensor *end = tensors + total; tensors < end;) {
        const muon_shape shape = muon_shape_of(g->schedule->plan->params, tensors->index);
        const int count = batch_size(g, tensors, end - tensors, shape);
        const int64_t size = shape.rows * shape.cols;
        arena scratch = g->scratch;
        float *values = arena_alloc(&scratch, (size_t)(count * size) * sizeof(float));
        for (int i = 0; i < count; i++) {
            if (are_split)
                copy_split(g, tensors[i].index, values + i * size, false);
            else
                write_direction(g, tensors[i].index, values + i * size);
        }
        orthogonalize(g->dev, scratch, values, shape, count, -g->rule->lr);
        for (int i = 0; i < count; i++) {
            if (are_split)
                copy_split(g, tensors[i].index, values + i * size, true);
            else
                add_update(g, tensors[i].index, values + i * size);
        }
        tensors += count;
    }
}

/* ---- Rounds ---- */

/* Fills `held` with the directions of a round's tensors, and lays out both buffers. Returns the
 * tensors that this rank owns. */
static range prepare_round(const group_step *g, range round)
{
    const muon *m = g->muon;
    const muon_schedule *s = g->schedule;
    const group members = s->any_bucket->dp_group;
    const int own = group_index(members, s->plan->mesh.rank);
    for (int i = 0; i < members.size; i++) m->held_parts[i] = m->owned_parts[i] = (range){0};
    range owned = {0};
    for (int64_t i = round.begin, written = 0; i < range_end(round); i++) {
        const muon_tensor *t = &s->split[i];
        const int64_t count = write_direction(g, t->index, g->held + written);
        m->held_parts[t->owner].count += count;
        written += count;
        if (t->owner != own) continue;
        if (owned.count++ == 0) owned.begin = i;
        const range holders = holders_of(s->plan, t->index);
        for (int64_t holder = holders.begin; holder < range_end(holders); holder++)
            m->owned_parts[holder].count += elements_held(s->plan, t->index, holder).count;
    }
    for (int i = 0; i < members.size; i++) {
        m->held_parts[i].begin = i ? range_end(m->held_parts[i - 1]) : 0;
        m->owned_parts[i].begin = i ? range_end(m->owned_parts[i - 1]) : 0;
        m->next_input[i] = m->next_output[i] = m->owned_parts[i].begin;
    }
    return owned;
}

static void run_round(const group_step *g, range round, range local)
{
    const muon_schedule *s = g->schedule;
    const mesh *m = &s->plan->mesh;
    const range owned = prepare_round(g, round);
    ticket directions = collective_start(m, s->any_bucket->over,
                                         (collective){.kind = ALL_TO_ALL,
                                                      .unit = sizeof(float),
                                                      .data = g->owned,
                                                      .send = g->held,
                                                      .sent = g->muon->held_parts,
                                                      .received = g->muon->owned_parts},
                                         "the all-to-all of Muon's directions");
    orthogonalize_tensors(g, s->local + local.begin, local.count, false);
    collective_wait(m, &directions);
    orthogonalize_tensors(g, s->split + owned.begin, owned.count, true);
    collective_run(m, s->any_bucket->over,
                   (collective){.kind = ALL_TO_ALL,
                                .unit = sizeof(float),
                                .data = g->held,
                                .send = g->owned,
                                .sent = g->muon->owned_parts,
                                .received = g->muon->held_parts},
                   "the all-to-all of Muon's updates");
    for (int64_t i = round.begin, read = 0; i < range_end(round); i++)
        read += add_update(g, s->split[i].index, g->held + read);
}

/* The local tensors are spread over the rounds, to hide the first all-to-all of each. */
static void update_group(const group_step *g)
{
    const muon_schedule *s = g->schedule;
    if (s->rounds == 0 && s->local_count) orthogonalize_tensors(g, s->local, s->local_count, false);
    range round = {0};
    for (int number = 0; number < s->rounds && !comm_lost(s->plan->mesh.world); number++) {
        round = (range){range_end(round), 0};
        while (range_end(round) < s->split_count && s->split[range_end(round)].round == number)
            round.count++;
        run_round(g, round, range_part(s->local_count, s->rounds, number));
    }
}

void muon_update(const muon *m, const flat_buffer *momentum, const muon_rule *rule)
{
    for (const muon_schedule *s = m->schedules; s < m->schedules + MUON_GROUPS; s++) {
        group_step g = {.muon = m,
                        .schedule = s,
                        .momentum = momentum,
                        .rule = rule,
                        .dev = m->zero->grads.dev,
                        .scratch = {m->scratch.memory, m->scratch.bytes}};
        alloc_round_buffers(&g, s);
        update_group(&g);
    }
}
