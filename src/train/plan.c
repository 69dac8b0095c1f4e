/* What a run would cost on each layout. Memory is measured by the trainer's own planning; traffic
 * and time are counted from the same placement, with all experts getting the same number of rows.
 */
#include "base/float_mode.h"
#include "parallel/pipeline.h"
#include "train/inputs.h"
#include "train/layout.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* A process without its tensors: its code, its buffers for files and threads, and MPI's own. */
#define PROGRAM_BYTES 8e6
#define MPI_BYTES 16e6

/* Sending a byte is taken to last as long as this many multiply-adds, as 1 TFLOP/s to 10 GB/s. */
#define BYTE_COST 50

typedef struct {
    layout layout;
    footprint needs; /* of the rank that needs most when routing is even */
    double other;
    double memory, worst_memory;
    double sent; /* bytes in a step, by the rank that sends most */
    double bubble, time;
} estimate;

struct moiety_plan {
    estimate *layouts;
    size_t count, recommended; /* `count` if none fits */
    double least_time;
    text_list notes;
};

static double bucket_traffic(const layout *l, const bucket *b, double rounds, double gathers,
                             double reductions, double each_sum, bool last)
{
    const double owned =
        (double)shard_of(b->size, b->holders, last ? b->holders.size - 1 : 0).count;
    const double spread = owned * (b->holders.size - 1), others = (double)b->size - owned;
    if (!b->trainable) return l->zero == 3 ? rounds * gathers * spread * sizeof(float) : 0;
    const double sums = (l->zero >= 2 ? rounds * reductions : 1) * others * each_sum;
    if (l->zero == 0) return sums + spread * each_sum;
    return sums + (l->zero == 3 ? rounds * gathers : 1) * spread * sizeof(float);
}

/* Of the rank with the largest shards or, if `last`, the smallest: that one has more sums to send.
 */
static double state_traffic(const layout *l, const local_model *net, double rounds, double each_sum,
                            bool last)
{
    const shard_plan *p = &net->shard_plan;
    const bool tied = net->param_table.spec.tied;
    double bytes = 0;
    for (const bucket *b = p->buckets; b < p->buckets + p->bucket_count; b++) {
        if (!b->held) continue;
        const param_info *first = &net->param_table.entries[b->first];
        const bool doubles = tied && first->role == ROLE_EMBEDDING;
        const double uses = doubles && p->mesh.pp == 1 ? 2 : 1;
        bytes += bucket_traffic(l, b, rounds, first->layer >= 0 ? 2 : uses, uses, each_sum, last);
        if (doubles && b->trainable && p->mesh.pp > 1)
            bytes += (double)b->parts[OWNED].count * each_sum;
    }
    return bytes;
}

/* The tokens that the first `lanes` lanes get in a step. */
static double tokens_of(const moiety_run *run, const local_model *net, int lanes)
{
    const mesh *m = &net->shard_plan.mesh;
    const int64_t round = run->train.micro_batch * mesh_dense_dp_size(m),
                  all = run->train.global_batch;
    const int64_t theirs = run->train.micro_batch * lanes;
    const int64_t count = all / round * theirs + min_i64(all % round, theirs);
    return (double)count * (double)sequence_length(run, &net->param_table.spec);
}

static double share_of_experts(const local_model *net)
{
    const int64_t experts = net->param_table.spec.moe.experts;
    return (double)experts_held(&net->shard_plan.mesh, experts).count / (double)max_i64(experts, 1);
}

static double activation_traffic(const layout *l, const moiety_run *run, const local_model *net)
{
    const model_spec *spec = &net->param_table.spec;
    const mesh *m = &l->mesh;
    const double mine = tokens_of(run, net, 1), team = tokens_of(run, net, m->ep);
    const double top_k = (double)spec->moe.top_k, width = (double)spec->width;
    const double leaving = top_k * mine * (1 - share_of_experts(net));
    const double back = top_k * (team - mine) * share_of_experts(net);
    const bool once = sends_each_token_once(m->ep, spec->moe.top_k);
    const double out = once ? mine * (m->ep - 1) : leaving, forwards = l->recompute ? 2 : 1;
    /* Beside the rows go their gates and, for tokens that are sent once, their index. */
    const double floats =
        ((forwards + 1) * out + 2 * back) * width + forwards * (1 + once) * leaving + back;
    const double layers = (double)routed_among(spec, net->shard_plan.layers);
    const int neighbours = !mesh_is_first_stage(m) + !mesh_is_last_stage(m);
    return (layers * floats + neighbours * mine * (double)stream_cols(spec)) * sizeof(float);
}

static double multiply_adds(const layout *l, const moiety_run *run, const local_model *net)
{
    const model_spec *s = &net->param_table.spec;
    const int64_t length = sequence_length(run, s);
    const double width = (double)s->width, tokens = tokens_of(run, net, 1);
    const double rows = tokens_of(run, net, l->mesh.ep) * share_of_experts(net);
    double blocks = 0;
    for (int64_t i = net->shard_plan.layers.begin; i < range_end(net->shard_plan.layers); i++) {
        const layer_spec layer = layer_at(s, i);
        const attention_spec *a = &layer.attention;
        const int64_t keys =
            (1 + a->bidirectional) * (a->window ? min_i64(2 * a->window, length) : length);
        const double attention =
            (double)a->head_dim *
            (2 * width * (double)(a->heads + a->kv_heads) + (double)(a->heads * keys));
        const double for_a_unit = (1 + up_parts(&layer)) * width;
        blocks +=
            tokens * (attention + for_a_unit * (double)(layer.shared_hidden + layer.mlp_hidden)) +
            rows * for_a_unit * (double)(layer.moe.hidden * layer.moe.top_k);
    }
    const double scored = is_classifier(s) ? tokens / (double)length : tokens;
    const double head = mesh_is_last_stage(&l->mesh) ? scored * width * (double)s->vocab : 0;
    return (l->recompute ? 4 : 3) * blocks + 3 * head;
}

/* Raises the estimate to what the network's rank needs. */
static moiety_status add_rank(estimate *e, const moiety_run *run, const local_model *net,
                              moiety_error *err)
{
    const layout l = {net->shard_plan.mesh, e->layout.zero, e->layout.recompute};
    runner r = {0};
    footprint needs;
    const moiety_status status = layout_prepare(&l, run, net, &r, &needs, err);
    runner_free(&r);
    if (status) return status;

    const double rounds =
        (double)pipeline_rounds(&l.mesh, run->train.global_batch, run->train.micro_batch);
    const double memory = footprint_state(needs) + needs.activations + e->other;
    const double each_sum = (double)grad_element_bytes(mode_of(run).inexact);
    const double sent = fmax(state_traffic(&l, net, rounds, each_sum, false),
                             state_traffic(&l, net, rounds, each_sum, true)) +
                        activation_traffic(&l, run, net);
    if (memory > e->memory) e->needs = needs;
    e->memory = fmax(e->memory, memory);
    e->worst_memory = fmax(e->worst_memory, memory + needs.routing);
    e->sent = fmax(e->sent, sent);
    e->bubble = (l.mesh.pp - 1) / (rounds + l.mesh.pp - 1);
    e->time = fmax(e->time, (multiply_adds(&l, run, net) + BYTE_COST * sent) / (1 - e->bubble));
    return MOIETY_OK;
}

/* Three ranks stand for all. A stage's first rank has the most experts, the largest shards and the
 * most micro-batches. Of the middle stages, the first has the most layers and passes under way. */
static moiety_status add_mesh(moiety_plan *plan, const moiety_run *run, const model_spec *spec,
                              mesh m, moiety_error *err)
{
    enum { ZERO_STAGES = 4 };
    const int count = (must_recompute(spec) ? 1 : 2) * ZERO_STAGES;
    estimate *grown = realloc(plan->layouts, (plan->count + (size_t)count) * sizeof *grown);
    if (!grown) return FAIL_MEMORY(err);
    plan->layouts = grown;
    estimate *ways = grown + plan->count;
    plan->count += (size_t)count;
    const double other = PROGRAM_BYTES + (mesh_dense_dp_size(&m) * m.pp > 1 ? MPI_BYTES : 0);
    for (int way = 0; way < count; way++)
        ways[way] = (estimate){{m, way % ZERO_STAGES, way >= count - ZERO_STAGES}, .other = other};

    moiety_status status = MOIETY_OK;
    for (int stage = 0; !status && stage < m.pp; stage++) {
        if (stage > 1 && stage < m.pp - 1) continue;
        local_model net;
        m.rank = mesh_rank_at_stage(&m, stage);
        status = layout_local_model(&net, run, spec, m, err);
        for (int way = 0; !status && way < count; way++)
            status = add_rank(&ways[way], run, &net, err);
        local_model_free(&net);
    }
    return status;
}

/* The fastest that fits even the worst routing; failing that, the fastest that fits even routing.
 */
static void recommend(moiety_plan *plan, double limit)
{
    plan->recommended = plan->count;
    plan->least_time = INFINITY;
    const estimate *best = NULL;
    for (size_t i = 0; i < plan->count; i++) {
        const estimate *e = &plan->layouts[i];
        plan->least_time = fmin(plan->least_time, e->time);
        if (e->memory > limit) continue;
        const int safer = best ? (e->worst_memory <= limit) - (best->worst_memory <= limit) : 1;
        if (safer < 0) continue;
        if (safer || e->time < best->time || (e->time == best->time && e->memory < best->memory)) {
            best = e;
            plan->recommended = i;
        }
    }
}

static moiety_status fill(moiety_plan *plan, const moiety_run *run, int ranks, moiety_error *err)
{
    run_inputs inputs = {0};
    moiety_status status = inputs_read_model(&inputs, run, NULL, &plan->notes, err);
    const model_spec *spec = &inputs.spec;
    for (int pp = 1; !status && pp <= min_i64(ranks, spec->layers); pp++) {
        for (int ep = 1; !status && ranks % pp == 0 && ep <= ranks / pp; ep++) {
            if (mesh_is_possible(spec, ranks, ep, pp))
                status = add_mesh(plan, run, spec, (mesh){NULL, 0, ranks / (ep * pp), ep, pp}, err);
        }
    }
    inputs_free(&inputs);
    return status;
}

moiety_status moiety_plan_make(moiety_plan **out, const moiety_run *run, int ranks, double memory,
                               moiety_error *err)
{
    *out = NULL;
    if (ranks < 1 || ranks > MAX_RANKS)
        return REFUSE(err, "a plan for %d ranks was asked for; use 1 to %d", ranks, MAX_RANKS);
    if (!(memory >= 0))
        return REFUSE(err, "the memory is %g; give bytes, or 0 for no limit", memory);
    moiety_plan *plan = calloc(1, sizeof *plan);
    if (!plan) return FAIL_MEMORY(err);
    const fenv_t callers = float_mode_pin();
    const moiety_status status = fill(plan, run, ranks, err);
    if (!status) recommend(plan, memory > 0 ? memory : INFINITY);
    float_mode_restore(&callers);
    if (status)
        moiety_plan_free(plan);
    else
        *out = plan;
    return status;
}

void moiety_plan_free(moiety_plan *plan)
{
    if (!plan) return;
    free(plan->layouts);
    text_list_clear(&plan->notes);
    free(plan);
}

const char *moiety_plan_note(const moiety_plan *plan, size_t index)
{
    return index < plan->notes.count ? plan->notes.items[index] : NULL;
}

size_t moiety_plan_layout_count(const moiety_plan *plan)
{
    return plan->count;
}

double moiety_plan_value(const moiety_plan *plan, size_t index, const char *name)
{
    if (index >= plan->count) return NAN;
    const estimate *e = &plan->layouts[index];
    const struct {
        const char *name;
        double value;
    } fields[] = {{"dp", e->layout.mesh.dp},
                  {"ep", e->layout.mesh.ep},
                  {"pp", e->layout.mesh.pp},
                  {"zero", e->layout.zero},
                  {"recompute", e->layout.recompute},
                  {"weights", e->needs.weights},
                  {"gradients", e->needs.gradients},
                  {"optimizer", e->needs.optimizer},
                  {"activations", e->needs.activations},
                  {"other", e->other},
                  {"memory", e->memory},
                  {"worst_routing", e->worst_memory - e->memory},
                  {"sent", e->sent},
                  {"bubble", e->bubble},
                  {"time", e->time / plan->least_time},
                  {"recommended", index == plan->recommended}};
    for (size_t i = 0; i < COUNT_OF(fields); i++) {
        if (strcmp(fields[i].name, name) == 0) return fields[i].value;
    }
    return NAN;
}
