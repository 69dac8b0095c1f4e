/* One training step, and what follows it: the log, validation and saving. */
#include "base/float_mode.h"
#include "base/integer.h"
#include "base/machine.h"
#include "model/pipeline.h"
#include "optim/nudge.h"
#include "optim/schedule.h"
#include "train/trainer.h"

enum { MOST_SKIPS_IN_A_ROW = 5 };

static bool is_due(int64_t step, int64_t every, int64_t last)
{
    return step == last || (every > 0 && step % every == 0);
}

static void validate_as(moiety_trainer *t, const char *loss, const char *accuracy,
                        moiety_status *status, moiety_error *err)
{
    const measurement found = pipeline_measure(&t->runner, &t->inputs.valid_order, NULL, NULL);
    json_put(t->latest_line, loss, metrics_number(found.loss), status, err);
    if (is_classifier(&t->inputs.spec))
        json_put(t->latest_line, accuracy, metrics_number(found.accuracy), status, err);
}

/* Collective, whatever `*status` is. */
static void validate(moiety_trainer *t, moiety_status *status, moiety_error *err)
{
    spend_on(t->dev, ON_VALIDATION);
    validate_as(t, "valid_loss", "valid_accuracy", status, err);
    if (optimizer_part(&t->optimizer, PART_AVERAGE)) {
        optimizer_swap_average(&t->optimizer);
        validate_as(t, "ema_valid_loss", "ema_valid_accuracy", status, err);
        optimizer_swap_average(&t->optimizer);
    }
    spend_on(t->dev, ON_THE_REST);
}

/* By epochs, a step does not reach into the next one. */
static range next_sequences(const moiety_trainer *t)
{
    const int64_t all = t->inputs.train_order.count, most = t->run->train.global_batch;
    return (range){t->at.position,
                   t->run->train.epochs ? min_i64(most, all - t->at.position % all) : most};
}

static json_t *layer_numbers(const model_spec *spec, moiety_status *status, moiety_error *err)
{
    json_t *numbers = json_array();
    for (int64_t layer = 0; layer < spec->layers; layer++) {
        if (layer_is_routed(spec, layer)) json_append(numbers, json_integer(layer), status, err);
    }
    return numbers;
}

static void log_routers(const moiety_trainer *t, const loss_totals *totals, moiety_status *status,
                        moiety_error *err)
{
    const model_spec *spec = &t->inputs.spec;
    if (spec->moe.experts == 0) return;
    if (t->run->router.z_weight != 0)
        json_put(t->latest_line, "z_loss", metrics_number(exact_sum_value(&totals->z)), status,
                 err);
    json_put(t->latest_line, "dropped", json_integer(totals->dropped), status, err);
    json_t *layers = json_array();
    for (int64_t layer = 0; layer < spec->layers; layer++) {
        if (!layer_is_routed(spec, layer)) continue;
        const int64_t *loads = t->runner.stack.loads + layer * spec->moe.experts;
        json_t *counts = json_array();
        for (int64_t e = 0; e < spec->moe.experts; e++)
            json_append(counts, json_integer(loads[e]), status, err);
        json_append(layers, counts, status, err);
    }
    if (routed_layers(spec) < spec->layers)
        json_put(t->latest_line, LAYERS_FIELD, layer_numbers(spec, status, err), status, err);
    json_put(t->latest_line, LOADS_FIELD, layers, status, err);
}

/* Takes the step and describes it in `latest_line`. */
static moiety_status advance(moiety_trainer *t, int64_t *spoiled, moiety_error *err)
{
    const moiety_run *run = t->run;
    const schedule rates = {(schedule_kind)run->optimizer.schedule, run->optimizer.lr,
                            run->optimizer.min_lr, run->optimizer.warmup, t->steps};
    const int64_t step = t->at.step + 1;
    const double started = machine_seconds(), lr = schedule_rate(&rates, step);
    const range taken = next_sequences(t);
    const order_counts size = order_size(&t->inputs.train_order, taken);
    const objective goal = {size.tokens, size.targets, (balance_kind)run->router.balance,
                            t->inputs.balance_weight, run->router.z_weight};
    const loss_totals totals = pipeline_train(&t->runner, &t->inputs.train_order, taken, &goal);
    if (comm_lost(t->world)) return comm_status(t->world, err);
    const update_result update = optimizer_update(&t->optimizer, lr);
    spend_on(t->dev, ON_THE_REST);
    if (update.spoiled < 0 && goal.balance == BALANCE_BIAS)
        nudge_selection_biases(&t->shards.values, t->runner.stack.loads, run->router.bias_rate);
    moiety_status status = mesh_agree_on_devices(&t->layout.mesh, err);
    if (status) return status;
    const double seconds = machine_seconds() - started;
    *spoiled = update.spoiled;
    t->at = (run_position){step, range_end(taken),
                           update.spoiled >= 0 ? t->at.skipped_in_a_row + 1 : 0};

    json_decref(t->latest_line);
    json_t *line = t->latest_line = json_object();
    const double loss = exact_sum_value(&totals.cross_entropy) / (double)max_i64(size.targets, 1);
    json_put(line, "step", json_integer(step), &status, err);
    json_put(line, "loss", metrics_number(loss), &status, err);
    if (is_classifier(&t->inputs.spec))
        json_put(line, "accuracy", metrics_number((double)totals.hits / (double)size.targets),
                 &status, err);
    json_put(line, "balance_loss", metrics_number(exact_sum_value(&totals.balance)), &status, err);
    json_put(line, "grad_norm", metrics_number(update.grad_norm), &status, err);
    json_put(line, "lr", metrics_number(lr), &status, err);
    json_put(line, "tokens", json_integer(size.tokens), &status, err);
    json_put(line, "targets", json_integer(size.targets), &status, err);
    json_put(line, "tokens_per_s", metrics_number((double)size.tokens / seconds), &status, err);
    if (update.spoiled >= 0) json_put(line, "skipped", json_true(), &status, err);
    if (t->inputs.valid_order.count && is_due(step, run->train.eval_every, t->steps))
        validate(t, &status, err);
    moiety_error fault;
    const moiety_status sound = mesh_agree_on_devices(&t->layout.mesh, &fault);
    if (sound) return FAIL(err, sound, "%s", fault.message);
    log_routers(t, &totals, &status, err);
    return status;
}

static moiety_status report_skip(moiety_trainer *t, int64_t spoiled, moiety_error *err)
{
    const tensor_name name = catalog_name(&t->net.catalog, spoiled);
    const char *too_large = t->run->train.exact ? "exceeds 2048" : "its square is not";
    if (t->at.skipped_in_a_row < MOST_SKIPS_IN_A_ROW)
        return text_list_add(
            &t->notes, err,
            "step %lld: update skipped, because the gradient of %s is not finite or %s",
            (long long)t->at.step, name.text, too_large);
    return FAIL(err, MOIETY_DIVERGED,
                "step %lld: training has diverged: %lld updates in a row were skipped, the last "
                "because the gradient of %s "
                "is not finite or %s; lower optimizer.lr, add optimizer.warmup, or check "
                "the starting weights",
                (long long)t->at.step, (long long)t->at.skipped_in_a_row, name.text, too_large);
}

/* After the last step there is nothing to go on with meanwhile. */
static moiety_status save_if_due(moiety_trainer *t, moiety_error *err)
{
    if (!is_due(t->at.step, t->run->output.save_every, t->last_step))
        return trainer_settle_save(t, false, err);
    return trainer_save(t, t->run->output.async_save && !moiety_trainer_done(t), err);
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
    int64_t spoiled = -1;
    moiety_status status = advance(t, &spoiled, err);
    if (!status && trainer_leads(t))
        status = journal_write(&t->journal, t->latest_line, t->runner.stack.loads,
                               moiety_trainer_done(t), &t->notes, err);
    if (!status && spoiled >= 0) status = report_skip(t, spoiled, err);
    status = moiety_comm_agree(t->world, status, err);
    spend_on(t->dev, ON_SAVING);
    if (status)
        trainer_settle_save(t, true, &(moiety_error){0}); /* the first failure is the one to tell */
    else
        status = save_if_due(t, err);
    spend_on(t->dev, ON_THE_REST);
    float_mode_restore(&callers);
    return trainer_explain_failure(t, status, err);
}
