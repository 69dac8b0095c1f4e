/* Estimating a run's memory, traffic and time on every layout, for `moiety plan`. Memory comes from
 * the trainer's own planning code, and the rest from step_cost.h. */
#include "base/float_mode.h"
#include "checkpoint/run_folder.h"
#include "train/fit_advice.h"
#include "train/params.h"
#include "train/step_cost.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    layout layout;
    rank_memory breakdown; /* of the rank that needs the most under balanced routing */
    double other;
    double memory, worst_memory;
    step_cost step;
} estimate;

struct moiety_plan {
    estimate *layouts;
    size_t count, recommended; /* `recommended` equals `count` if no layout fits */
    double best_time;
    double available; /* the bytes for each rank, or infinity */
    cluster cluster;
    run_pace pace;
    moiety_error advice;
    text_list notes;
};

/* Raises Muon's cost to at least that of the stage of `sharding`. */
static moiety_status add_muon_stage(muon_cost *most, const moiety_run *run,
                                    const shard_plan *sharding, moiety_error *err)
{
    if (optimizer_settings_of(run).kind != OPTIMIZER_MUON) return MOIETY_OK;
    muon_cost own;
    const moiety_status status = muon_plan(&own, sharding, mode_of(run).gpu, err);
    most->multiply_adds = fmax(most->multiply_adds, own.multiply_adds);
    for (int i = 0; i < MUON_GROUPS; i++)
        most->sent_bytes[i] = fmax(most->sent_bytes[i], own.sent_bytes[i]);
    return status;
}

/* Raises the estimate's memory to at least that of `model`'s rank. */
static moiety_status add_rank(estimate *e, const moiety_run *run, const local_model *model,
                              const shard_plan *sharding, moiety_error *err)
{
    const layout l = {model->mesh, e->layout.zero, e->layout.recompute};
    runner r = {0};
    rank_memory breakdown;
    const moiety_status status = layout_plan_memory(&l, run, model, sharding, &r, &breakdown, err);
    runner_free(&r);
    if (status) return status;

    const double memory = model_state_bytes(breakdown) + breakdown.activations + e->other;
    if (memory > e->memory) e->breakdown = breakdown;
    e->memory = fmax(e->memory, memory);
    e->worst_memory = fmax(e->worst_memory, memory + breakdown.imbalance);
    return MOIETY_OK;
}

static moiety_status add_step_costs(const moiety_plan *plan, estimate *variants, int count,
                                    const moiety_run *run, const shard_plan *sharding,
                                    muon_cost of_muon, moiety_error *err)
{
    cost_model costs;
    const moiety_status status =
        cost_model_init(&costs, run, sharding, &plan->cluster, plan->pace, err);
    costs.muon = of_muon;
    for (estimate *e = variants; !status && e < variants + count; e++)
        e->step = estimate_step(&costs, e->layout);
    cost_model_free(&costs);
    return status;
}

/* Adds an estimate on this mesh for each ZeRO stage that the optimizer runs, with and without
 * recomputation. */
static moiety_status add_mesh(moiety_plan *plan, const moiety_run *run, const param_table *params,
                              mesh m, moiety_error *err)
{
    const int least = optimizer_least_zero_stage(optimizer_settings_of(run).kind),
              stages = 4 - least, count = (must_recompute(&params->spec) ? 1 : 2) * stages;
    estimate *grown = realloc(plan->layouts, (plan->count + (size_t)count) * sizeof *grown);
    if (!grown) return FAIL_MEMORY(err);
    plan->layouts = grown;
    estimate *variants = grown + plan->count;
    plan->count += (size_t)count;
    const double other = program_bytes(&m);
    for (int variant = 0; variant < count; variant++)
        variants[variant] =
            (estimate){{m, least + variant % stages, variant >= count - stages}, .other = other};

    moiety_status status = MOIETY_OK;
    muon_cost of_muon = {0};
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
        if (!status) status = add_muon_stage(&of_muon, run, &sharding, err);
        if (!status && stage == m.pp - 1)
            status = add_step_costs(plan, variants, count, run, &sharding, of_muon, err);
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
        plan->best_time = fmin(plan->best_time, e->step.seconds);
        if (e->memory > limit) continue;
        const int gain_in_safety =
            best ? (e->worst_memory <= limit) - (best->worst_memory <= limit) : 1;
        if (gain_in_safety < 0) continue;
        if (gain_in_safety || e->step.seconds < best->step.seconds ||
            (e->step.seconds == best->step.seconds && e->memory < best->memory)) {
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

/* A plan may be for another machine, so a device that is missing here only leaves the hours out. */
static moiety_status ask_device(moiety_plan *plan, const moiety_run *run, run_inputs *inputs,
                                const param_table *params, const moiety_plan_options *options,
                                moiety_error *err)
{
    const bool reads_memory = !options->ranks && options->memory == 0,
               times_gemms = options->estimates_hours && options->flops == 0;
    device *dev = NULL;
    moiety_error reason;
    moiety_status status = MOIETY_OK;
    if (reads_memory || times_gemms)
        status = open_device_for_plan(&dev, run, plan->cluster.ranks_per_node, &reason);
    const bool has_device = dev && !status;
    if (status == MOIETY_NO_MEMORY)
        status = FAIL_MEMORY(err);
    else if (status)
        status = text_list_add(&plan->notes, err, "the %s cannot be measured here: %s",
                               times_gemms ? "speed" : "free memory", reason.message);
    if (has_device && reads_memory) plan->available = dev->memory->available(dev);
    if (!status && options->estimates_hours && (has_device || !times_gemms))
        status = estimate_pace(&plan->pace, times_gemms ? dev : NULL, run, inputs, params,
                               &plan->notes, err);
    device_close(dev);
    return status;
}

static moiety_status fill_plan(moiety_plan *plan, const moiety_run *run,
                               const moiety_plan_options *options, moiety_error *err)
{
    moiety_status status = cluster_init(&plan->cluster, options, mode_of(run).gpu, err);
    const int ranks = plan->cluster.ranks;
    if (!status && options->inter_node_bandwidth > 0 && cluster_nodes(&plan->cluster) == 1)
        status = text_list_add(&plan->notes, err,
                               "the inter-node bandwidth is unused, because all ranks are on one "
                               "node; give a lower number of ranks per node");
    run_inputs inputs = {0};
    if (!status) status = inputs_read_model(&inputs, run, NULL, &plan->notes, err);
    const model_spec *spec = &inputs.spec;
    param_table params = {0};
    if (!status) status = run_params_init(&params, run, &inputs, err);
    if (!status) status = run_params_read_dtypes(&params, &inputs, NULL, err);
    if (!status) status = ask_device(plan, run, &inputs, &params, options, err);
    for (int pp = 1; !status && pp <= min_i64(ranks, spec->layers); pp++) {
        for (int ep = 1; !status && ranks % pp == 0 && ep <= ranks / pp; ep++) {
            if (mesh_is_possible(spec, ranks, ep, pp))
                status =
                    add_mesh(plan, run, &params, (mesh){NULL, 0, ranks / (ep * pp), ep, pp}, err);
        }
    }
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
    if (options->flops != 0 && !(options->flops >= 1 && isfinite(options->flops)))
        return REFUSE(err, "a rank's speed is %g; give FLOP per second, or 0 for the default",
                      options->flops);
    moiety_plan *plan = calloc(1, sizeof *plan);
    if (!plan) return FAIL_MEMORY(err);
    plan->available = options->memory > 0 ? options->memory : INFINITY;
    plan->pace = pace_at(options->flops, mode_of(run));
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
    const double step_seconds = plan->pace.is_assumed ? NAN : e->step.seconds;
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
                  {"sent", e->step.sent},
                  {"network", e->step.network},
                  {"network_total", e->step.network_total},
                  {"waiting", e->step.waiting},
                  {"bubble", e->step.bubble},
                  {"time", e->step.seconds / plan->best_time},
                  {"step_seconds", step_seconds},
                  {"hours", step_seconds * plan->pace.steps / 3600},
                  {"available", plan->available},
                  {"nodes", cluster_nodes(&plan->cluster)},
                  {"ranks_per_node", plan->cluster.ranks_per_node},
                  {"intra_node_bandwidth", plan->cluster.intra_node},
                  {"inter_node_bandwidth", plan->cluster.inter_node},
                  {"flops", plan->pace.flops},
                  {"recommended", index == plan->recommended}};
    for (size_t i = 0; i < COUNT_OF(fields); i++) {
        if (strcmp(fields[i].name, name) == 0) return fields[i].value;
    }
    return NAN;
}
