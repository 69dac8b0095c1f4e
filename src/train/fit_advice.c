/* Searching for overrides with the trainer's own memory planning.
 *
 * It tries changes to the model in the order of their cost in quality. With each, it tries
 * sharding, recomputation and smaller micro-batches. */
#include "train/fit_advice.h"

#include "checkpoint/record.h"
#include "train/lora_inputs.h"
#include "train/params.h"

#include <math.h>

enum { ADVISED_RANK = 16 };
#define USABLE_FRACTION 0.97 /* The free memory varies, and the program takes some. */

typedef struct {
    bool adds_lora, lowers_expert_rank;
    int quantize; /* the index of a value of model.quantize, or 0 to keep the run's */
} model_change;

static const model_change changes[] = {
    {0},
    {.quantize = QUANTIZE_Q8_0},
    {.adds_lora = true},
    {.adds_lora = true, .quantize = QUANTIZE_Q8_0},
    {.adds_lora = true, .lowers_expert_rank = true},
    {.adds_lora = true, .lowers_expert_rank = true, .quantize = QUANTIZE_Q8_0},
    {.quantize = QUANTIZE_NF4},
    {.adds_lora = true, .quantize = QUANTIZE_NF4},
    {.adds_lora = true, .lowers_expert_rank = true, .quantize = QUANTIZE_NF4}};

/* The run with a change to its model. `run` shares all its pointers but `locations`. */
typedef struct {
    const fit_problem *problem;
    moiety_run run;
    run_inputs inputs;
    param_table params;
} candidate;

static void mark_overridden(moiety_run *run, const char *key)
{
    json_object_object_add(run->locations, key, json_object_new_string("override"));
}

static void apply_change(moiety_run *run, model_change change)
{
    run->locations = json_copy(run->locations);
    if (change.adds_lora && !run->lora.rank) {
        run->lora.rank = ADVISED_RANK;
        run->model.freeze = (text_list){0};
        mark_overridden(run, "lora.rank");
    }
    if (run->parallel.pack_weights == PACK_ALWAYS) run->parallel.pack_weights = PACK_NEVER;
    if (change.lowers_expert_rank) run->lora.expert_rank = 1;
    if (change.quantize > run->model.quantize) {
        run->model.quantize = change.quantize;
        mark_overridden(run, QUANTIZE_KEY);
    }
}

/* Returns false if the changed run is invalid or pointless, or if its weights cannot fit. */
static bool describe_model(candidate *c)
{
    const fit_problem *p = c->problem;
    text_list notes = {0};
    moiety_error ignored;
    c->inputs.copied_model = p->copied_model;
    const bool is_valid = !inputs_read_model(&c->inputs, &c->run, p->checkpoint, &notes, &ignored);
    text_list_clear(&notes);
    const double ranks = mesh_dense_dp_size(&p->layout.mesh) * p->layout.mesh.pp;
    return is_valid && !(c->inputs.random_init && c->run.lora.rank != p->run->lora.rank) &&
           least_state_bytes(&c->run, &c->inputs) / ranks <= p->available &&
           !run_params_init(&c->params, &c->run, &c->inputs, &ignored) &&
           !run_params_read_dtypes(&c->params, &c->inputs, p->checkpoint, &ignored);
}

typedef struct {
    int zero;
    bool recompute;
    int64_t micro_batch;
} step_choice;

/* Returns the bytes of the rank that needs the most. See is_bounding_stage. */
static double bytes_needed(const candidate *c, step_choice choice)
{
    moiety_run run = c->run;
    run.train.micro_batch = choice.micro_batch;
    layout l = {c->problem->layout.mesh, choice.zero, choice.recompute};
    double most = 0;
    const stage_split split = split_layers(&c->params, l.mesh.pp);
    for (int stage = 0; stage < l.mesh.pp; stage++) {
        if (!is_bounding_stage(&c->params.spec, &split, stage)) continue;
        local_model model;
        shard_plan sharding = {0};
        runner r = {0};
        rank_memory m;
        moiety_error ignored;
        l.mesh.rank = mesh_rank_at_stage(&l.mesh, stage);
        const bool failed = local_model_init(&model, &c->params, l.mesh, &ignored) ||
                            shard_plan_init(&sharding, &c->params, l.mesh, &ignored) ||
                            layout_plan_memory(&l, &run, &model, &sharding, &r, &m, &ignored);
        most = failed ? INFINITY
                      : fmax(most, model_state_bytes(m) + m.activations + program_bytes(&l.mesh) +
                                       (mode_of(&run).gpu ? m.imbalance : 0));
        runner_free(&r);
        shard_plan_free(&sharding);
        local_model_free(&model);
    }
    return most;
}

static bool fits(const candidate *c, step_choice choice)
{
    return bytes_needed(c, choice) <= USABLE_FRACTION * c->problem->available;
}

static void append_overrides(const candidate *c, step_choice choice, moiety_error *advice)
{
    const moiety_run *old = c->problem->run, *new = &c->run;
    const layout *l = &c->problem->layout;
    const bool names_layout = c->problem->names_layout;
    error_append(advice, "\n ");
    if (new->lora.rank != old->lora.rank) error_append(advice, " lora.rank=%d", ADVISED_RANK);
    if (new->lora.expert_rank != old->lora.expert_rank) error_append(advice, " lora.expert_rank=1");
    if (new->model.freeze.count != old->model.freeze.count)
        error_append(advice, " " FREEZE_KEY "=null");
    if (new->model.quantize != old->model.quantize)
        error_append(advice, " " QUANTIZE_KEY "=%s", quantization_name(c->params.quantized_type));
    if (names_layout)
        error_append(advice, " parallel.ep=%d parallel.pp=%d", l->mesh.ep, l->mesh.pp);
    if (names_layout || choice.zero != l->zero)
        error_append(advice, " parallel.zero=%d", choice.zero);
    if (new->parallel.pack_weights != old->parallel.pack_weights)
        error_append(advice, " parallel.pack_weights=never");
    if (choice.recompute != l->recompute) error_append(advice, " parallel.recompute=true");
    if (choice.micro_batch != old->train.micro_batch)
        error_append(advice, " train.micro_batch=%lld", (long long)choice.micro_batch);
    error_append(advice, "   # needs %s", text_bytes(bytes_needed(c, choice)).text);
}

/* Halves the micro-batch until the run fits. Returns false if it does not fit with 1 either. */
static bool lower_micro_batch(const candidate *c, step_choice *choice)
{
    if (c->problem->checkpoint || !fits(c, (step_choice){choice->zero, choice->recompute, 1}))
        return false;
    while (!fits(c, *choice)) choice->micro_batch /= 2;
    return true;
}

static bool advise_with_zero(const candidate *c, int zero, moiety_error *advice)
{
    step_choice plain = {zero, c->problem->layout.recompute, c->run.train.micro_batch},
                recomputing = {zero, true, plain.micro_batch};
    if (fits(c, plain)) {
        append_overrides(c, plain, advice);
        return true;
    }
    const bool batch_suffices = lower_micro_batch(c, &plain);
    if (batch_suffices) append_overrides(c, plain, advice);
    if (!fits(c, recomputing) && (batch_suffices || !lower_micro_batch(c, &recomputing)))
        return batch_suffices;
    append_overrides(c, recomputing, advice);
    return true;
}

bool append_fitting_overrides(const fit_problem *problem, moiety_error *advice)
{
    const layout *l = &problem->layout;
    const int last_zero = mesh_dense_dp_size(&l->mesh) > 1 ? 3 : l->zero;
    bool found = false;
    for (size_t i = 0; !found && i < (problem->checkpoint ? 1 : COUNT_OF(changes)); i++) {
        candidate c = {problem, *problem->run};
        apply_change(&c.run, changes[i]);
        const bool is_usable = describe_model(&c);
        for (int zero = l->zero; is_usable && !found && zero <= last_zero; zero++)
            found = advise_with_zero(&c, zero, advice);
        param_table_free(&c.params);
        inputs_free(&c.inputs);
        json_object_put(c.run.locations);
    }
    return found;
}
