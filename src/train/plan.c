/* What a run would cost on each layout. Memory is measured by the trainer's own planning; traffic
 * and time are counted from the same shard plan, with all experts getting the same number of rows.
 */
#include "base/float_mode.h"
#include "parallel/pipeline.h"
#include "train/inputs.h"
#include "train/layout.h"
#include "train/params.h"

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
        (double)shard_of(b->size, b->dp_group, last ? b->dp_group.size - 1 : 0).count;
    const double spread = owned * (b->dp_group.size - 1), others = (double)b->size - owned;
    if (!b->trainable)
        return l->zero == 3 ? rounds * gathers * spread * (double)dtype_size(b->type) : 0;
    const double sums = (l->zero >= 2 ? rounds * reductions : 1) * others * each_sum;
    if (l->zero == 0) return sums + spread * each_sum;
    return sums + (l->zero == 3 ? rounds * gathers : 1) * spread * sizeof(float);
}

/* Of the rank with the largest shards or, if `last`, the smallest: that one has more sums to send.
 */
static double state_traffic(const layout *l, const shard_plan *p, double rounds, double each_sum,
                            bool last)
{
    const int64_t tied = p->params->tied_embedding;
    double bytes = 0;
    for (const bucket *b = p->buckets; b < p->buckets + p->bucket_count; b++) {
        if (!b->is_local) continue;
        const bool in_block = p->params->entries[b->first_tensor].decl->module.kind == MODULE_BLOCK;
        const bool is_tied = tied >= 0 && b == bucket_of(p, tied);
        const double uses = is_tied && p->mesh.pp == 1 ? 2 : 1;
        bytes += bucket_traffic(l, b, rounds, in_block ? 2 : uses, uses, each_sum, last);
        if (is_tied && b->trainable && p->mesh.pp > 1)
            bytes += (double)b->elements[OWNED].count * each_sum;
    }
    return bytes;
}

/* Returns the tokens that the first `dp_ranks` data-parallel ranks get in a step. */
static double tokens_of(const moiety_run *run, const local_model *model, int dp_ranks)
{
    const mesh *m = &model->mesh;
    const int64_t round = run->train.micro_batch * mesh_dense_dp_size(m),
                  all = run->train.global_batch;
    const int64_t theirs = run->train.micro_batch * dp_ranks;
    const int64_t count = all / round * theirs + min_i64(all % round, theirs);
    return (double)count * (double)sequence_length(run, &model->params->spec);
}

static double fraction_of_experts(const local_model *model)
{
    const int64_t experts = model->params->spec.moe.experts;
    return (double)local_experts(&model->mesh, experts).count / (double)max_i64(experts, 1);
}

static double activation_traffic(const layout *l, const moiety_run *run, const local_model *model)
{
    const model_spec *spec = &model->params->spec;
    const mesh *m = &l->mesh;
    const double mine = tokens_of(run, model, 1), ep_group = tokens_of(run, model, m->ep);
    const double top_k = (double)spec->moe.router.top_k, width = (double)spec->width;
    const double leaving = top_k * mine * (1 - fraction_of_experts(model));
    const double back = top_k * (ep_group - mine) * fraction_of_experts(model);
    const bool once = all_gathers_tokens(m->ep, spec->moe.router.top_k);
    const double out = once ? mine * (m->ep - 1) : leaving, forwards = l->recompute ? 2 : 1;
    /* Beside the rows go their gates and, for tokens that are sent once, their index. */
    const double floats =
        ((forwards + 1) * out + 2 * back) * width + forwards * (1 + once) * leaving + back;
    const double layers = (double)routed_among(spec, model->layers);
    const int neighbours = !mesh_is_first_stage(m) + !mesh_is_last_stage(m);
    return (layers * floats + neighbours * mine * (double)stream_cols(spec)) * sizeof(float);
}

static double multiply_adds(const layout *l, const moiety_run *run, const local_model *model)
{
    const model_spec *s = &model->params->spec;
    const int64_t length = sequence_length(run, s);
    const double width = (double)s->width, tokens = tokens_of(run, model, 1);
    const double rows = tokens_of(run, model, l->mesh.ep) * fraction_of_experts(model);
    double blocks = 0;
    for (int64_t i = model->layers.begin; i < range_end(model->layers); i++) {
        const block_spec b = block_at(s, i);
        const double mixing = methods_of(&b.mixer)->multiply_adds(&b.mixer, s->width, length);
        blocks += tokens * (mixing + experts_multiply_adds(&b.ffn.mlp.expert, s->width)) +
                  rows * (double)b.ffn.moe.router.top_k *
                      experts_multiply_adds(&b.ffn.moe.expert, s->width);
    }
    const double scored = task_of(s)->classifies ? tokens / (double)length : tokens;
    const double in_head = mesh_is_last_stage(&l->mesh) ? scored * width * (double)s->vocab : 0;
    return (l->recompute ? 4 : 3) * blocks + 3 * in_head;
}

/* Raises the estimate to what the model's rank needs. */
static moiety_status add_rank(estimate *e, const moiety_run *run, const local_model *model,
                              const shard_plan *sharding, moiety_error *err)
{
    const layout l = {model->mesh, e->layout.zero, e->layout.recompute};
    runner r = {0};
    footprint needs;
    const moiety_status status = layout_prepare(&l, run, model, sharding, &r, &needs, err);
    runner_free(&r);
    if (status) return status;

    const double rounds =
        (double)pipeline_rounds(&l.mesh, run->train.global_batch, run->train.micro_batch);
    const double memory = footprint_state(needs) + needs.activations + e->other;
    const double each_sum = (double)grad_element_bytes(mode_of(run).inexact);
    const double sent = fmax(state_traffic(&l, sharding, rounds, each_sum, false),
                             state_traffic(&l, sharding, rounds, each_sum, true)) +
                        activation_traffic(&l, run, model);
    if (memory > e->memory) e->needs = needs;
    e->memory = fmax(e->memory, memory);
    e->worst_memory = fmax(e->worst_memory, memory + needs.routing);
    e->sent = fmax(e->sent, sent);
    e->bubble = (l.mesh.pp - 1) / (rounds + l.mesh.pp - 1);
    e->time = fmax(e->time, (multiply_adds(&l, run, model) + BYTE_COST * sent) / (1 - e->bubble));
    return MOIETY_OK;
}

/* Three ranks stand for all. A stage's first rank has the most experts, the largest shards and the
 * most micro-batches. Of the middle stages, the first has the most layers and passes under way. */
static moiety_status add_mesh(moiety_plan *plan, const moiety_run *run, const param_table *params,
                              mesh m, moiety_error *err)
{
    enum { ZERO_STAGES = 4 };
    const int count = (must_recompute(&params->spec) ? 1 : 2) * ZERO_STAGES;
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
        local_model model;
        shard_plan sharding = {0};
        m.rank = mesh_rank_at_stage(&m, stage);
        status = local_model_init(&model, params, m, err);
        if (!status) status = shard_plan_init(&sharding, params, m, err);
        for (int way = 0; !status && way < count; way++)
            status = add_rank(&ways[way], run, &model, &sharding, err);
        shard_plan_free(&sharding);
        local_model_free(&model);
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
    param_table params = {0};
    if (!status) status = run_params_init(&params, run, spec, err);
    if (!status) status = run_params_read_dtypes(&params, &inputs, NULL, err);
    for (int pp = 1; !status && pp <= min_i64(ranks, spec->layers); pp++) {
        for (int ep = 1; !status && ranks % pp == 0 && ep <= ranks / pp; ep++) {
            if (mesh_is_possible(spec, ranks, ep, pp))
                status =
                    add_mesh(plan, run, &params, (mesh){NULL, 0, ranks / (ep * pp), ep, pp}, err);
        }
    }
    param_table_free(&params);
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
