/* Opening a run: check every input, plan the memory, fill the weights, and only then write. */
#include "base/checksum.h"
#include "base/integer.h"
#include "base/pinned_math.h"
#include "checkpoint/reader.h"
#include "train/identity.h"
#include "train/metrics.h"
#include "train/trainer.h"

#include <stdlib.h>

static optimizer_settings optimizer_settings_of(const moiety_run *run)
{
    return (optimizer_settings){(optimizer_kind)run->optimizer.name,
                                {run->optimizer.betas[0], run->optimizer.betas[1]},
                                run->optimizer.eps,
                                run->optimizer.momentum,
                                run->optimizer.weight_decay,
                                run->optimizer.clip};
}

/* The state is checked by itself first: a model far too big may not even have a catalog. */
static moiety_status plan_memory(moiety_trainer *t, moiety_error *err)
{
    const moiety_run *run = t->run;
    const optimizer_settings settings = optimizer_settings_of(run);
    const double parameters = count_parameters(&t->inputs.spec, false),
                 available = t->dev->memory->available(t->dev);
    const int each = optimizer_bytes_per_parameter(&settings);
    if (parameters * each > available)
        return run_blame(run, run->model.from ? "model.from" : "model.config",
                         REFUSE(err,
                                "the model is too big for memory: training its %.0f parameters "
                                "takes %s, at %d bytes each, and %s "
                                "is available; use a smaller hidden_size or intermediate_size, or "
                                "fewer layers or experts",
                                parameters, text_bytes(parameters * each).text, each,
                                text_bytes(available).text),
                         err);

    moiety_status status = network_init(&t->net, &t->inputs.spec, err);
    if (status) return status;
    const runner_limits limits = {
        .trains = true, .sequences = run->train.micro_batch, .length = run->data.seq_len};
    status = runner_plan(&t->runner, &t->net, limits, err);
    const double state = (double)store_size(&t->net.catalog) * each,
                 activations = (double)runner_bytes(&t->runner);
    if (!status && state + activations > available)
        status = REFUSE(err,
                        "the run is too big for memory: a micro-batch takes %s beside the model's "
                        "%s, and %s is available; "
                        "lower train.micro_batch or data.seq_len, or use a smaller model",
                        text_bytes(activations).text, text_bytes(state).text,
                        text_bytes(available).text);
    return run_blame(run, "train.micro_batch", status, err);
}

static moiety_status allocate(moiety_trainer *t, moiety_error *err)
{
    const optimizer_settings settings = optimizer_settings_of(t->run);
    moiety_status status = store_allocate(&t->weights, t->dev, &t->net.catalog, err);
    if (!status) network_bind(&t->net, &t->weights);
    if (!status) status = optimizer_init(&t->optimizer, &settings, &t->net, &t->weights, err);
    return status ? status : runner_allocate(&t->runner, t->dev, err);
}

static moiety_status identify(moiety_trainer *t, tensor_reader *start, moiety_error *err)
{
    const run_inputs *in = &t->inputs;
    if (!in->has_start)
        return identity_make(&t->identity, t->run, in, t->run->model.from ? NULL : "random", err);
    uint64_t fingerprint = 0;
    moiety_status status = reader_open(start, in->start.text, "model", &t->net.catalog, err);
    if (!status) status = reader_fingerprint(start, &fingerprint, err);
    return status ? status
                  : identity_make(&t->identity, t->run, in, checksum_text(fingerprint).text, err);
}

static moiety_status begin(moiety_trainer *t, const tensor_reader *start, moiety_error *err)
{
    const moiety_status status = allocate(t, err);
    if (status) return status;
    if (t->inputs.has_start) return reader_load(start, &t->weights, err);
    store_randomise(&t->weights, &t->net.catalog, (uint64_t)t->run->train.seed);
    return MOIETY_OK;
}

static moiety_status note_resumption(moiety_trainer *t, const checkpoint_record *record,
                                     moiety_error *err)
{
    const char *path = t->checkpoint.text;
    if (t->at.step >= t->run->train.steps)
        return text_list_add(
            &t->notes, err, "the run is already finished, at %s; raise train.steps to go on", path);
    if (t->at.step >= t->last_step)
        return text_list_add(
            &t->notes, err,
            "the run has already reached train.stop_at, at %s; set train.stop_at=0 to go on", path);
    const char *caveat =
        record->numerics == NUMERICS_VERSION ? "" : ", saved by a version that rounds differently";
    return text_list_add(&t->notes, err, "resuming from %s%s", path, caveat);
}

static moiety_status if_damaged(const moiety_trainer *t, moiety_status status, moiety_error *err)
{
    if (status == MOIETY_BAD_INPUT)
        error_append(err, "; or move %s away, to go on from the checkpoint before it",
                     t->checkpoint.text);
    return status;
}

static moiety_status resume(moiety_trainer *t, moiety_error *err)
{
    const char *path = t->checkpoint.text;
    checkpoint_record record;
    moiety_status status = if_damaged(t, checkpoint_read_record(&record, path, err), err);
    if (!status) status = identity_check(t->identity, record.settings, path, err);
    if (!status) status = allocate(t, err);
    if (!status) status = if_damaged(t, checkpoint_load(path, &record, &t->optimizer, err), err);
    t->at = record.progress;
    if (!status) status = note_resumption(t, &record, err);
    json_decref(record.all);
    return status;
}

static moiety_status start_writing(moiety_trainer *t, moiety_error *err)
{
    moiety_status status = run_folder_claim(&t->folder, err);
    if (status == MOIETY_IO_FAILED) {
        error_append(err, "; choose a folder that can be written");
        status = MOIETY_BAD_INPUT;
    }
    if (status) return run_blame(t->run, "output.dir", status, err);
    if (t->folder.newest >= t->last_step) return MOIETY_OK;
    status = metrics_open(&t->log, t->folder.path, t->at.step, &t->notes, err);
    return !status && t->last_step == 0 ? trainer_save(t, err) : status;
}

static moiety_status open_run(moiety_trainer *t, moiety_error *err)
{
    const moiety_run *run = t->run;
    moiety_status status = cpu_open(&t->dev, (int)run->parallel.threads, NULL, err);
    if (!status)
        status =
            run_blame(run, "output.dir", run_folder_open(&t->folder, run->output.dir, err), err);
    if (status) return status;
    const bool resuming = t->folder.newest >= 0;
    if (resuming) t->checkpoint = run_folder_checkpoint(&t->folder, t->folder.newest);

    tensor_reader start = {0};
    status =
        inputs_read_model(&t->inputs, run, resuming ? t->checkpoint.text : NULL, &t->notes, err);
    if (!status) status = plan_memory(t, err);
    if (!status) status = inputs_read_data(&t->inputs, run, &t->notes, err);
    if (!status) status = identify(t, &start, err);
    if (!status) status = resuming ? resume(t, err) : begin(t, &start, err);
    reader_close(&start);
    return status ? status : start_writing(t, err);
}

moiety_status moiety_trainer_open(moiety_trainer **out, const moiety_run *run, moiety_error *err)
{
    *out = NULL;
    moiety_trainer *t = calloc(1, sizeof *t);
    if (!t) return FAIL_MEMORY(err);
    t->run = run;
    t->last_step =
        run->train.stop_at ? min_i64(run->train.stop_at, run->train.steps) : run->train.steps;
    const fenv_t callers = float_mode_pin();
    const moiety_status status = open_run(t, err);
    float_mode_restore(&callers);
    /* A default that was taken can be the cause, and there is no trainer left to ask for notes. */
    for (size_t i = 0; status && i < t->notes.count; i++)
        error_append(err, "\n  note: %s", t->notes.items[i]);
    if (status)
        moiety_trainer_free(t);
    else
        *out = t;
    return status;
}

void moiety_trainer_free(moiety_trainer *t)
{
    if (!t) return;
    output_close(&t->log, MOIETY_OK, NULL);
    run_folder_close(&t->folder);
    runner_free(&t->runner);
    optimizer_free(&t->optimizer);
    store_free(&t->weights);
    network_free(&t->net);
    device_close(t->dev);
    inputs_free(&t->inputs);
    json_decref(t->identity);
    json_decref(t->latest_line);
    text_list_clear(&t->notes);
    free(t);
}
