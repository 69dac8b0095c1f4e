/* Estimating a run's memory, traffic and time on every layout, for `moiety plan`. Memory comes from
 * the trainer's own planning code. Traffic and time are counted from the same shard plan, and
 * assume balanced routing. */
#include "base/float_mode.h"
#include "checkpoint/run_folder.h"
#include "parallel/pipeline.h"
#include "train/duration.h"
#include "train/fit_advice.h"
#include "train/params.h"
#include "train/step_work.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* Sending one byte is assumed to take as long as this many multiply-adds, which is the ratio of
 * 1 TFLOP/s to 10 GB/s. */
#define BYTE_COST 50

typedef struct {
    layout layout;
    rank_memory breakdown; /* of the rank that needs the most under balanced routing */
    double other;
    double memory, worst_memory;
    double sent; /* the bytes per step of the rank that sends the most */
    double bubble, time;
} estimate;

struct moiety_plan {
    estimate *layouts;
    size_t count, recommended; /* `recommended` equals `count` if no layout fits */
    double best_time;
    double available; /* the bytes for each rank, or infinity */
    run_pace pace;
    moiety_error advice;
    text_list notes;
};

/* Returns the bytes that a rank sends for one bucket in a step. `gathers` and `reductions` count
 * the all-gathers in ZeRO-3, and the reduce-scatters from ZeRO-2 on, for each micro-batch. */
static double bucket_traffic(const layout *l, const bucket *b, double rounds, double gathers,
                             double reductions, double grad_bytes, bool is_last_rank)
{
    const double owned =
        (double)shard_of(b->size, b->dp_group, is_last_rank ? b->dp_group.size - 1 : 0).count;
    const double gathered = owned * (b->dp_group.size - 1), unowned = (double)b->size - owned;
    if (!b->trainable)
        return l->zero == 3 ? rounds * gathers * gathered * dtype_bytes_each(b->type) : 0;
    const double reduce_bytes = (l->zero >= 2 ? rounds * reductions : 1) * unowned * grad_bytes;
    if (l->zero == 0) return reduce_bytes + gathered * grad_bytes;
    return reduce_bytes + (l->zero == 3 ? rounds * gathers : 1) * gathered * sizeof(float);
}

/* Returns the bytes of weights and gradients that a rank sends in a step. The first rank has the
 * largest shards, and so sends the most weights. The last rank sends the most gradients. */
static double state_traffic(const layout *l, const shard_plan *p, double rounds, double grad_bytes,
                            bool is_last_rank)
{
    const int64_t tied = p->params->tied_embedding;
    double bytes = 0;
    for (const bucket *b = p->buckets; b < p->buckets + p->bucket_count; b++) {
        if (!b->is_local) continue;
        const bool in_block = p->params->entries[b->first_tensor].decl->module.kind == MODULE_BLOCK;
        const bool is_tied = tied >= 0 && b == bucket_of(p, tied);
        const double uses = is_tied && p->mesh.pp == 1 ? 2 : 1;
        bytes += bucket_traffic(l, b, rounds, in_block ? 2 : uses, uses, grad_bytes, is_last_rank);
        if (is_tied && b->trainable && p->mesh.pp > 1)
            bytes += (double)b->elements[OWNED].count * grad_bytes;
    }
    return bytes;
}

/* Returns the tokens that the first `dp_ranks` data-parallel ranks get in a step. */
static double tokens_per_step(const moiety_run *run, const local_model *model, int dp_ranks)
{
    const mesh *m = &model->mesh;
    const int64_t per_round = run->train.micro_batch * mesh_dense_dp_size(m),
                  global_batch = run->train.global_batch;
    const int64_t selected = run->train.micro_batch * dp_ranks;
    const int64_t count =
        global_batch / per_round * selected + min_i64(global_batch % per_round, selected);
    return (double)count * (double)sequence_length(run, &model->params->spec);
}

static double fraction_of_experts(const local_model *model)
{
    const int64_t experts = model->params->spec.moe.experts;
    return (double)local_experts(&model->mesh, experts).count / (double)max_i64(experts, 1);
}

/* Returns the bytes of activations and their gradients that a rank sends in a step. */
static double activation_traffic(const layout *l, const moiety_run *run, const local_model *model)
{
    const model_spec *spec = &model->params->spec;
    const mesh *m = &l->mesh;
    const double own_tokens = tokens_per_step(run, model, 1),
                 group_tokens = tokens_per_step(run, model, m->ep);
    const double top_k = (double)spec->moe.router.top_k, width = (double)spec->width;
    const double rows_sent = top_k * own_tokens * (1 - fraction_of_experts(model));
    const double rows_received = top_k * (group_tokens - own_tokens) * fraction_of_experts(model);
    const bool gathers_tokens = all_gathers_tokens(m->ep, spec->moe.router.top_k);
    const double rows_dispatched = gathers_tokens ? own_tokens * (m->ep - 1) : rows_sent,
                 forward_passes = l->recompute ? 2 : 1;
    const double wide_rows = (forward_passes + 1) * rows_dispatched + 2 * rows_received;
    const double element_bytes = (double)dtype_size(activation_type(mode_of(run)));
    /* Each row is sent with its routing weight. When tokens are all-gathered, a row's token index
     * is sent too. */
    const double floats = forward_passes * (1 + gathers_tokens) * rows_sent + rows_received;
    const double layers = (double)routed_among(spec, model->layers);
    const int neighbours = !mesh_is_first_stage(m) + !mesh_is_last_stage(m);
    return layers * wide_rows * width * element_bytes +
           (layers * floats + neighbours * own_tokens * (double)stream_cols(spec)) * sizeof(float);
}

/* Returns the multiply-adds of a rank in a step. */
static double multiply_adds(const layout *l, const moiety_run *run, const local_model *model)
{
    const model_spec *s = &model->params->spec;
    const int64_t length = sequence_length(run, s);
    const token_work work = work_per_token(model->params, model->layers, length, l->recompute);
    const double tokens = tokens_per_step(run, model, 1);
    const double rows = tokens_per_step(run, model, l->mesh.ep) * fraction_of_experts(model);
    const double scored_rows = tokens / (double)length * (double)most_targets(s, 1, length);
    return tokens * work.dense + rows * work.experts +
           (mesh_is_last_stage(&l->mesh) ? scored_rows * work.head : 0);
}

/* Raises each figure of the estimate to at least the figure of `model`'s rank. */
static moiety_status add_rank(estimate *e, const moiety_run *run, const local_model *model,
                              const shard_plan *sharding, moiety_error *err)
{
    const layout l = {model->mesh, e->layout.zero, e->layout.recompute};
    runner r = {0};
    rank_memory breakdown;
    const moiety_status status = layout_plan_memory(&l, run, model, sharding, &r, &breakdown, err);
    runner_free(&r);
    if (status) return status;

    const double rounds =
        (double)pipeline_rounds(&l.mesh, run->train.global_batch, run->train.micro_batch);
    const double memory = model_state_bytes(breakdown) + breakdown.activations + e->other;
    const double grad_bytes = (double)grad_element_bytes(mode_of(run).inexact);
    const double sent = fmax(state_traffic(&l, sharding, rounds, grad_bytes, false),
                             state_traffic(&l, sharding, rounds, grad_bytes, true)) +
                        activation_traffic(&l, run, model);
    if (memory > e->memory) e->breakdown = breakdown;
    e->memory = fmax(e->memory, memory);
    e->worst_memory = fmax(e->worst_memory, memory + breakdown.imbalance);
    e->sent = fmax(e->sent, sent);
    e->bubble = (l.mesh.pp - 1) / (rounds + l.mesh.pp - 1);
    e->time = fmax(e->time, (multiply_adds(&l, run, model) + BYTE_COST * sent) / (1 - e->bubble));
    return MOIETY_OK;
}

/* Adds an estimate for each ZeRO stage on this mesh, with and without recomputation. */
static moiety_status add_mesh(moiety_plan *plan, const moiety_run *run, const param_table *params,
                              mesh m, moiety_error *err)
{
    enum { ZERO_STAGES = 4 };
    const int count = (must_recompute(&params->spec) ? 1 : 2) * ZERO_STAGES;
    estimate *grown = realloc(plan->layouts, (plan->count + (size_t)count) * sizeof *grown);
    if (!grown) return FAIL_MEMORY(err);
    plan->layouts = grown;
    estimate *variants = grown + plan->count;
    plan->count += (size_t)count;
    const double other = program_bytes(&m);
    for (int variant = 0; variant < count; variant++)
        variants[variant] =
            (estimate){{m, variant % ZERO_STAGES, variant >= count - ZERO_STAGES}, .other = other};

    moiety_status status = MOIETY_OK;
    const stage_split split = split_layers(params, m.pp);
    for (int stage = 0; !status && stage < m.pp; stage++) {
        if (!is_bounding_stage(&params->spec, &split, stage)) continue;
        local_model model;
        shard_plan sharding = {0};
        m.rank = mesh_rank_at_stage(&m, stage);
        status = local_model_init(&model, params, m, err);
        if (!status) status = shard_plan_init(&sharding, params, m, err);
        for (int variant = 0; !status && variant < count; variant++)
            status = add_rank(&variants[variant], run, &model, &sharding, err);
        shard_plan_free(&sharding);
        local_model_free(&model);
    }
    return status;
}

/* Recommends the fastest layout that fits in `limit` bytes under the worst routing. If there is
 * none, it recommends the fastest layout that fits under balanced routing. */
static void recommend(moiety_plan *plan, double limit)
{
    plan->recommended = plan->count;
    plan->best_time = INFINITY;
    const estimate *best = NULL;
    for (size_t i = 0; i < plan->count; i++) {
        const estimate *e = &plan->layouts[i];
        plan->best_time = fmin(plan->best_time, e->time);
        if (e->memory > limit) continue;
        const int gain_in_safety =
            best ? (e->worst_memory <= limit) - (best->worst_memory <= limit) : 1;
        if (gain_in_safety < 0) continue;
        if (gain_in_safety || e->time < best->time ||
            (e->time == best->time && e->memory < best->memory)) {
            best = e;
            plan->recommended = i;
        }
    }
}

/* Advises from the layout that needs the least memory. */
static void advise(moiety_plan *plan, const moiety_run *run, const model_spec *spec, int ranks)
{
    const estimate *least = plan->layouts;
    for (const estimate *e = least; e < plan->layouts + plan->count; e++)
        least = e->memory < least->memory ? e : least;
    const file_path latest = path_join(run->output.dir, LATEST_NAME);
    const fit_problem problem = {.run = run,
                                 .checkpoint = path_is_folder(latest.text) ? latest.text : NULL,
                                 .layout = {least->layout.mesh, (int)run->parallel.zero,
                                            run->parallel.recompute || must_recompute(spec)},
                                 .names_layout = ranks > 1,
                                 .available = plan->available};
    append_fitting_overrides(&problem, &plan->advice);
}

/* A plan may be for another machine, so a device that is missing here only leaves the time out. */
static moiety_status ask_device(moiety_plan *plan, const moiety_run *run, run_inputs *inputs,
                                const param_table *params, const moiety_plan_options *options,
                                moiety_error *err)
{
    device *dev = NULL;
    moiety_error reason;
    moiety_status status =
        open_device_for_plan(&dev, run, (int)max_i64(options->ranks, 1), &reason);
    const bool has_device = !status;
    if (status)
        status = status == MOIETY_NO_MEMORY
                     ? FAIL_MEMORY(err)
                     : text_list_add(&plan->notes, err, "the time cannot be estimated here: %s",
                                     reason.message);
    if (has_device && !options->ranks && options->memory == 0)
        plan->available = dev->memory->available(dev);
    if (has_device && options->estimates_hours)
        status = estimate_pace(&plan->pace, dev, run, inputs, params, &plan->notes, err);
    device_close(dev);
    return status;
}

static moiety_status fill_plan(moiety_plan *plan, const moiety_run *run,
                               const moiety_plan_options *options, moiety_error *err)
{
    const int ranks = (int)max_i64(options->ranks, 1);
    run_inputs inputs = {0};
    moiety_status status = inputs_read_model(&inputs, run, NULL, &plan->notes, err);
    const model_spec *spec = &inputs.spec;
    param_table params = {0};
    if (!status) status = run_params_init(&params, run, &inputs, err);
    if (!status) status = run_params_read_dtypes(&params, &inputs, NULL, err);
    for (int pp = 1; !status && pp <= min_i64(ranks, spec->layers); pp++) {
        for (int ep = 1; !status && ranks % pp == 0 && ep <= ranks / pp; ep++) {
            if (mesh_is_possible(spec, ranks, ep, pp))
                status =
                    add_mesh(plan, run, &params, (mesh){NULL, 0, ranks / (ep * pp), ep, pp}, err);
        }
    }
    if (!status && (options->estimates_hours || !options->ranks))
        status = ask_device(plan, run, &inputs, &params, options, err);
    param_table_free(&params);
    if (!status) recommend(plan, plan->available);
    if (!status && plan->recommended == plan->count) advise(plan, run, spec, ranks);
    inputs_free(&inputs);
    return status;
}

static moiety_status refuse_ranks(int ranks, moiety_error *err)
{
    return REFUSE(err, "a plan for %d ranks was asked for; use 1 to %d", ranks, MAX_RANKS);
}

moiety_status moiety_plan_make_with(moiety_plan **out, const moiety_run *run,
                                    const moiety_plan_options *options, moiety_error *err)
{
    *out = NULL;
    if (options->ranks < 0 || options->ranks > MAX_RANKS) return refuse_ranks(options->ranks, err);
    if (!(options->memory >= 0))
        return REFUSE(err, "the memory is %g; give bytes, or 0 for no limit", options->memory);
    moiety_plan *plan = calloc(1, sizeof *plan);
    if (!plan) return FAIL_MEMORY(err);
    plan->available = options->memory > 0 ? options->memory : INFINITY;
    plan->pace = (run_pace){NAN, NAN};
    const fenv_t caller_mode = float_mode_pin();
    const moiety_status status = fill_plan(plan, run, options, err);
    float_mode_restore(&caller_mode);
    if (status)
        moiety_plan_free(plan);
    else
        *out = plan;
    return status;
}

moiety_status moiety_plan_make(moiety_plan **out, const moiety_run *run, int ranks, double memory,
                               moiety_error *err)
{
    *out = NULL;
    return ranks ? moiety_plan_make_with(out, run, &(moiety_plan_options){ranks, memory}, err)
                 : refuse_ranks(ranks, err);
}

const char *moiety_plan_advice(const moiety_plan *plan)
{
    return *plan->advice.message ? plan->advice.message + 1 : NULL;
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
    const double step_seconds = e->time * plan->pace.seconds_per_work;
    const struct {
        const char *name;
        double value;
    } fields[] = {{"dp", e->layout.mesh.dp},
                  {"ep", e->layout.mesh.ep},
                  {"pp", e->layout.mesh.pp},
                  {"zero", e->layout.zero},
                  {"recompute", e->layout.recompute},
                  {"weights", e->breakdown.weights},
                  {"gradients", e->breakdown.gradients},
                  {"optimizer", e->breakdown.optimizer},
                  {"activations", e->breakdown.activations},
                  {"other", e->other},
                  {"memory", e->memory},
                  {"worst_routing", e->worst_memory - e->memory},
                  {"sent", e->sent},
                  {"bubble", e->bubble},
                  {"time", e->time / plan->best_time},
                  {"step_seconds", step_seconds},
                  {"hours", step_seconds * plan->pace.steps / 3600},
                  {"available", plan->available},
                  {"recommended", index == plan->recommended}};
    for (size_t i = 0; i < COUNT_OF(fields); i++) {
        if (strcmp(fields[i].name, name) == 0) return fields[i].value;
    }
    return NAN;
}
