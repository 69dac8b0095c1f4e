/* Computing validation losses, and reading them back from the log. */
#include "train/validation.h"

#include "base/checksum.h"
#include "parallel/pipeline.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#define LOSS_FIELD "valid_loss"

bool validation_is_due(const moiety_trainer *t)
{
    return t->inputs.valid_order.count &&
           step_is_due(t->progress.step, t->run->train.eval_every, t->total_steps);
}

static eval_result evaluate(moiety_trainer *t)
{
    return pipeline_evaluate(&t->runner, &t->inputs.valid_order, NULL, NULL);
}

static void add_metrics(const moiety_trainer *t, json_object *fields, bool of_ema,
                        eval_result result)
{
    json_object_object_add(fields, of_ema ? "ema_" LOSS_FIELD : LOSS_FIELD,
                           metrics_number(result.loss));
    if (task_of(&t->inputs.spec)->classifies)
        json_object_object_add(fields, of_ema ? "ema_valid_accuracy" : "valid_accuracy",
                               metrics_number(result.accuracy));
}

moiety_status validate(moiety_trainer *t, json_object *fields, moiety_error *err)
{
    profile_section(t->dev, SECTION_VALIDATION);
    const bool has_ema = optimizer_part(&t->optimizer, PART_EMA);
    eval_result of_weights = evaluate(t), of_ema = {0};
    if (has_ema && !t->runner.was_cancelled) {
        optimizer_swap_ema(&t->optimizer);
        of_ema = evaluate(t);
        optimizer_swap_ema(&t->optimizer);
    }
    profile_section(t->dev, SECTION_OTHER);
    moiety_error device_error;
    const moiety_status status = mesh_agree_on_devices(&t->layout.mesh, &device_error);
    if (status) return FAIL(err, status, "%s", device_error.message);
    t->validation_is_pending = t->runner.was_cancelled;
    if (t->validation_is_pending) return MOIETY_OK;
    add_metrics(t, fields, false, of_weights);
    if (has_ema) add_metrics(t, fields, true, of_ema);
    return MOIETY_OK;
}

int64_t validation_fingerprint(const run_inputs *in)
{
    if (in->valid_order.count == 0) return 0;
    const uint64_t parts[] = {stream_fingerprint(&in->valid.stream),
                              examples_fingerprint(&in->valid), in->valid.images.fingerprint,
                              (uint64_t)in->valid_order.length};
    return (int64_t)(checksum_of(parts, sizeof parts, 0) >> 1 | 1);
}

/* Rounds a loss to the digits in the log, so that a resumed run picks the same best checkpoint as
 * an uninterrupted run. */
static double as_logged(double loss)
{
    char text[32];
    snprintf(text, sizeof text, "%.9e", loss);
    return strtod(text, NULL);
}

/* If two losses are equal, the earlier checkpoint wins. A NaN loss never wins. */
static best_checkpoint better_of(best_checkpoint best, int64_t step, double loss)
{
    return as_logged(loss) < best.loss ? (best_checkpoint){step, as_logged(loss)} : best;
}

best_checkpoint validation_best(const moiety_trainer *t)
{
    const json_object *loss = json_object_object_get(t->latest_line, LOSS_FIELD);
    if (!json_is_number(loss)) return t->folder.best;
    return better_of(t->folder.best, t->progress.step, json_as_double(loss));
}

typedef struct {
    moiety_trainer *trainer;
    step_list checkpoints;
    int64_t queried_step;
    bool has_loss;
} log_search;

static moiety_status read_line(void *user, text_span text, int64_t next, moiety_error *err)
{
    (void)next;
    log_search *search = user;
    moiety_trainer *t = search->trainer;
    json_object *fields;
    if (metrics_parse(&fields, &(text_span){0}, text) == MOIETY_NO_MEMORY) return FAIL_MEMORY(err);
    const struct {
        double step, loss, pending;
    } line = {metrics_value(fields, "step"), metrics_value(fields, LOSS_FIELD),
              metrics_value(fields, PENDING_FIELD)};
    json_object_put(fields);
    if (!(line.step >= 0 && line.step <= MAX_STEPS)) return MOIETY_OK;
    const int64_t step = (int64_t)line.step;
    if (!step_list_has(search->checkpoints, step)) return MOIETY_OK;
    if (step >= t->retention.validation_since && !isnan(line.loss)) {
        t->folder.best = better_of(t->folder.best, step, line.loss);
        search->has_loss |= step == search->queried_step;
    }
    if (step != t->progress.step || line.pending != 1 || t->inputs.valid_order.count == 0)
        return MOIETY_OK;
    json_object_put(t->latest_line);
    const moiety_status status =
        json_parse_object(&t->latest_line, text.bytes, text.size, METRICS_NAME, LONG_JSON, err);
    t->validation_is_pending = !status;
    return status == MOIETY_BAD_INPUT ? MOIETY_OK : status;
}

moiety_status validation_read_log(moiety_trainer *t, step_list checkpoints, int64_t queried_step,
                                  bool *has_loss, moiety_error *err)
{
    const file_path path = path_join(run_folder_path(&t->folder), METRICS_NAME);
    if (!path_exists(path.text)) return MOIETY_OK;
    log_search search = {t, checkpoints, queried_step};
    input_file log;
    moiety_status status = input_open(&log, path.text, err);
    if (!status) status = metrics_read(&log, read_line, &search, err);
    *has_loss = search.has_loss;
    input_close(&log);
    return status;
}
