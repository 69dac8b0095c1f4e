/* One training step, and what follows it: the log, validation and saving. */
#include "base/float_mode.h"
#include "base/integer.h"
#include "base/machine.h"
#include "optim/expert_bias.h"
#include "optim/schedule.h"
#include "parallel/pipeline.h"
#include "train/validation.h"

enum { MAX_SKIPS_IN_A_ROW = 5 };

/* By epochs, a step does not reach into the next one. */
static range next_sequences(const moiety_trainer *t)
{
    const int64_t all = t->inputs.train_order.count, most = t->run->train.global_batch;
    return (range){t->at.position,
                   t->run->train.epochs ? min_i64(most, all - t->at.position % all) : most};
}

static json_object *layer_numbers(const model_spec *spec)
{
    json_object *numbers = json_object_new_array();
    for (int64_t layer = 0; layer < spec->layers; layer++) {
        if (layer_is_routed(spec, layer))
            json_object_array_add(numbers, json_object_new_int64(layer));
    }
    return numbers;
}

static void log_routers(const moiety_trainer *t, const loss_totals *totals)
{
    const model_spec *spec = &t->inputs.spec;
    if (spec->moe.experts == 0) return;
    if (t->run->router.z_weight != 0)
        json_object_object_add(t->latest_line, "z_loss",
                               metrics_number(exact_sum_value(&totals->z)));
    json_object_object_add(t->latest_line, "dropped", json_object_new_int64(totals->dropped));
    json_object *layers = json_object_new_array();
    for (int64_t layer = 0; layer < spec->layers; layer++) {
        if (!layer_is_routed(spec, layer)) continue;
        const int64_t *loads = t->runner.stage.expert_loads + layer * spec->moe.experts;
        json_object *counts = json_object_new_array();
        for (int64_t e = 0; e < spec->moe.experts; e++)
            json_object_array_add(counts, json_object_new_int64(loads[e]));
        json_object_array_add(layers, counts);
    }
    if (routed_layers(spec) < spec->layers)
        json_object_object_add(t->latest_line, LAYERS_FIELD, layer_numbers(spec));
    json_object_object_add(t->latest_line, LOADS_FIELD, layers);
}

/* What a step's line of the log tells. */
typedef struct {
    order_counts size;
    loss_totals totals;
    update_result update;
    double lr, seconds;
} step_result;

/* Collective: takes the step, unless it fails or the runner is cancelled. A gradient that has left
 * the range of its sums is computed again, from the same data and the same random numbers. */
static moiety_status advance(moiety_trainer *t, step_result *result, moiety_error *err)
{
    const moiety_run *run = t->run;
    const schedule rates = {(schedule_kind)run->optimizer.schedule, run->optimizer.lr,
                            run->optimizer.min_lr, run->optimizer.warmup, t->steps};
    const double started = machine_seconds();
    const range taken = next_sequences(t);
    *result = (step_result){.size = order_size(&t->inputs.train_order, taken),
                            .lr = schedule_rate(&rates, t->at.step + 1)};
    const objective goal = {result->size.tokens, result->size.targets,
                            (balance_kind)run->router.balance, t->inputs.balance_weight,
                            run->router.z_weight};
    do {
        result->totals = pipeline_train(&t->runner, &t->inputs.train_order, taken, &goal);
        if (comm_lost(t->world)) return comm_status(t->world, err);
        if (t->runner.was_cancelled) return mesh_agree_on_devices(&t->layout.mesh, err);
        result->update = optimizer_update(&t->optimizer, result->lr);
    } while (result->update.outcome == UPDATE_NEEDS_REPEAT);

    profile_section(t->dev, SECTION_OTHER);
    const bool updated = result->update.outcome == UPDATE_DONE;
    if (updated && goal.balance == BALANCE_BIAS)
        update_expert_biases(&t->zero.weights, t->runner.stage.expert_loads, run->router.bias_rate);
    const moiety_status status = mesh_agree_on_devices(&t->layout.mesh, err);
    if (status) return status;
    result->seconds = machine_seconds() - started;
    t->at =
        (run_position){t->at.step + 1, range_end(taken), updated ? 0 : t->at.skipped_in_a_row + 1};
    return MOIETY_OK;
}

/* Starts `latest_line` afresh. */
static void describe(moiety_trainer *t, const step_result *r)
{
    json_object_put(t->latest_line);
    json_object *line = t->latest_line = json_object_new_object();
    const double targets = (double)max_i64(r->size.targets, 1);
    json_object_object_add(line, "step", json_object_new_int64(t->at.step));
    json_object_object_add(line, "loss",
                           metrics_number(exact_sum_value(&r->totals.cross_entropy) / targets));
    if (task_of(&t->inputs.spec)->classifies)
        json_object_object_add(line, "accuracy",
                               metrics_number((double)r->totals.correct / targets));
    json_object_object_add(line, "balance_loss",
                           metrics_number(exact_sum_value(&r->totals.balance)));
    json_object_object_add(line, "grad_norm", metrics_number(r->update.grad_norm));
    json_object_object_add(line, "lr", metrics_number(r->lr));
    json_object_object_add(line, "tokens", json_object_new_int64(r->size.tokens));
    json_object_object_add(line, "targets", json_object_new_int64(r->size.targets));
    json_object_object_add(line, "tokens_per_s",
                           metrics_number((double)r->size.tokens / r->seconds));
    if (r->update.outcome != UPDATE_DONE)
        json_object_object_add(line, "skipped", json_object_new_boolean(true));
}

static moiety_status report_skip(moiety_trainer *t, update_result update, moiety_error *err)
{
    moiety_error cause;
    if (update.outcome == UPDATE_NOT_FINITE)
        error_set(&cause, "the gradient of %s is not finite",
                  param_saved_name(&t->params, update.tensor).text);
    else
        error_set(&cause,
                  "a gradient of norm %g, with optimizer.clip at %g, would make the optimizer's "
                  "state infinite",
                  update.grad_norm, t->run->optimizer.clip);
    if (t->at.skipped_in_a_row < MAX_SKIPS_IN_A_ROW)
        return text_list_add(&t->notes, err, "step %lld: update skipped, because %s",
                             (long long)t->at.step, cause.message);
    return FAIL(err, MOIETY_DIVERGED,
                "step %lld: training has diverged: %lld updates in a row were skipped, the last "
                "because %s; lower optimizer.lr, add optimizer.warmup, or check the starting "
                "weights",
                (long long)t->at.step, (long long)t->at.skipped_in_a_row, cause.message);
}

/* For rank 0: a job whose folder is gone ends, and one whose folder has moved follows it. */
static moiety_status check_folder(moiety_trainer *t, moiety_error *err)
{
    const held_folder *place = &t->folder.place;
    const moiety_status status = run_folder_check_owner(&t->folder, err);
    if (status || t->has_moved || path_is_open_as(place->name, place->descriptor)) return status;
    t->has_moved = true;
    return text_list_add(&t->notes, err, "%s has moved to %s, and the run goes on there",
                         place->name, held_folder_place(place).text);
}

/* Collective: a step, with its validation and its line of the log. */
static moiety_status take_step(moiety_trainer *t, moiety_error *err)
{
    step_result result;
    moiety_status status = advance(t, &result, err);
    if (status || t->runner.was_cancelled) return status;
    describe(t, &result);
    if (validation_is_due(t)) status = validate(t, t->latest_line, err);
    if (t->validation_is_pending)
        json_object_object_add(t->latest_line, PENDING_FIELD, json_object_new_boolean(true));
    log_routers(t, &result.totals);
    if (!status && trainer_is_rank_zero(t)) status = check_folder(t, err);
    if (!status && trainer_is_rank_zero(t))
        status = logger_write(&t->logger, t->latest_line, t->runner.stage.expert_loads,
                              t->at.step >= t->last_step, &t->notes, err);
    if (status || result.update.outcome == UPDATE_DONE) return status;
    return report_skip(t, result.update, err);
}

/* Collective: does a pending validation, whose losses take the place of the mark in the log. */
static moiety_status finish_validation(moiety_trainer *t, moiety_error *err)
{
    json_object *fields = JSON_OBJECT({"step", json_object_new_int64(t->at.step)}),
                *line = json_object_new_object();
    moiety_status status = validate(t, fields, err);
    const char *key;
    json_object *value;
    JSON_FOREACH (t->latest_line, key, value) {
        if (strcmp(key, PENDING_FIELD) != 0)
            json_object_object_add(line, key, json_object_get(value));
        else
            json_merge(line, fields);
    }
    /* In a run that has just resumed, only rank 0 has the line. */
    json_merge_missing(line, fields);
    if (!status && !t->validation_is_pending) {
        json_object_put(t->latest_line);
        t->latest_line = json_object_get(line);
        if (trainer_is_rank_zero(t)) status = check_folder(t, err);
        if (!status && trainer_is_rank_zero(t))
            status = logger_replace_last(&t->logger, line, fields, err);
    }
    json_object_put(fields);
    json_object_put(line);
    return status;
}

/* Collective, once the runner is cancelled. A data file that has changed ends the run, with a
 * checkpoint of the last step that read only sound data. */
static moiety_status stop(moiety_trainer *t, moiety_error *err)
{
    gradients_discard(&t->optimizer.gradients);
    moiety_error cause = t->runner.data_error;
    moiety_status status = moiety_comm_agree(t->world, t->runner.data_status, &cause);
    if (status == MOIETY_RANK_LOST) return FAIL(err, status, "%s", cause.message);
    if (!status)
        return FAIL(err, MOIETY_INTERRUPTED, "interrupted after step %lld", (long long)t->at.step);
    const moiety_status saved = t->at.step > 0 ? trainer_save(t, false, err) : MOIETY_OK;
    if (!saved)
        return FAIL(err, status, "%s, so the run has stopped after step %lld", cause.message,
                    (long long)t->at.step);
    error_prefix(err, "%s", cause.message);
    return saved;
}

moiety_status moiety_trainer_step(moiety_trainer *t, moiety_error *err)
{
    if (moiety_trainer_done(t))
        return REFUSE(err, "the run has reached its last step; raise %s to go on",
                      length_key(t->run));
    moiety_error unread;
    if (!err) err = &unread; /* another rank may want the message */
    const fenv_t callers = float_mode_pin();
    profile_resume(&t->profile);
    moiety_status status = t->validation_is_pending ? finish_validation(t, err) : take_step(t, err);
    status = moiety_comm_agree(t->world, status, err);
    profile_section(t->dev, SECTION_SAVING);
    if (status)
        trainer_finish_save(t, true, &(moiety_error){0}); /* the first failure is the one to tell */
    else
        status = t->runner.was_cancelled ? stop(t, err) : trainer_save_if_due(t, err);
    profile_section(t->dev, SECTION_OTHER);
    float_mode_restore(&callers);
    return trainer_explain_failure(t, status, err);
}
