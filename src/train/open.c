/* Opening a run: check every input, plan the memory, fill the weights, and only then write.
 *
 * It goes in phases. One may fail on some ranks only, so the ranks agree after each; within a
 * phase, no collective follows anything that can fail alone. */
#include "base/checksum.h"
#include "base/float_mode.h"
#include "base/machine.h"
#include "checkpoint/model_folder.h"
#include "config/settings.h"
#include "train/config_fingerprint.h"
#include "train/data.h"
#include "train/rank_consistency.h"
#include "train/resources.h"
#include "train/resume.h"
#include "train/retention.h"
#include "train/standby.h"
#include "train/start.h"

#include <stdlib.h>

static bool resumes(const moiety_trainer *t)
{
    return trainer_has_checkpoint(t) || record_of_copy(t);
}

static moiety_status compare_runs(moiety_trainer *t, moiety_error *err)
{
    return t->world ? require_same_settings(t->world, run_shared_settings(t->run), err) : MOIETY_OK;
}

static moiety_status look_at_folder(moiety_trainer *t, moiety_error *err)
{
    const moiety_status status = run_folder_open(&t->folder, t->run->output.dir, t->world, err);
    return status == MOIETY_RANK_LOST ? status
                                      : run_prefix_error(t->run, "output.dir", status, err);
}

static moiety_status count_steps(moiety_trainer *t, moiety_error *err)
{
    const moiety_run *run = t->run;
    const int64_t each = ceil_div(t->inputs.train_order.count, run->train.global_batch);
    if ((double)each * (double)run->train.epochs > MAX_STEPS)
        return REFUSE(err,
                      "%s: train.epochs is %lld, of %lld steps each; use at most %d steps in all",
                      run_place(run, "train.epochs"), (long long)run->train.epochs, (long long)each,
                      MAX_STEPS);
    trainer_count_steps(t);
    const long long warmup = run->optimizer.warmup, steps = t->steps;
    if (warmup <= steps || steps == 0) return MOIETY_OK;
    return text_list_add(&t->notes, err,
                         "optimizer.warmup is %lld, more than the %lld steps, so the rate never "
                         "reaches optimizer.lr",
                         warmup, steps);
}

static moiety_status read_model(moiety_trainer *t, moiety_error *err)
{
    return inputs_read_model(&t->inputs, t->run, moiety_trainer_checkpoint(t), &t->notes, err);
}

/* The collectives that follow depend on the number of tensors, so the models are compared first. */
static moiety_status compare_models(moiety_trainer *t, moiety_error *err)
{
    if (!t->world) return MOIETY_OK;
    json_object *settings = json_object_new_object();
    model_settings(settings, &t->inputs.spec);
    return require_same_settings(t->world, settings, err);
}

static moiety_status find_data(moiety_trainer *t, moiety_error *err)
{
    return data_find_files(&t->files, &t->inputs, t->run, &t->notes, err);
}

static moiety_status tokenize_data(moiety_trainer *t, moiety_error *err)
{
    const int threads = t->run->parallel.threads == AUTO ? 0 : t->threads;
    return data_prepare(&t->inputs, &t->files, t->run, t->world, threads, &t->notes, err);
}

static moiety_status read_data(moiety_trainer *t, moiety_error *err)
{
    const moiety_status status = data_open(&t->inputs, &t->files, t->run, &t->notes, err);
    data_split_clear(&t->files);
    if (!status) t->config_fingerprint = config_fingerprint_make(t->run, &t->inputs);
    return status;
}

/* A run that resumes does without the starting weights unless every rank has them. */
static moiety_status open_start(moiety_trainer *t, moiety_error *err)
{
    run_inputs *in = &t->inputs;
    int64_t lacking = !in->has_start;
    comm_sum(t->world, &lacking, sizeof lacking, "the search for the starting weights");
    if (lacking) in->has_start = false;
    if (!in->has_start) return MOIETY_OK;
    return in->copy ? reader_open_buffer(&t->start, in->copy->parts, &t->params, err)
                    : reader_open(&t->start, in->start.text, PART_WEIGHTS, &t->params, err);
}

static moiety_status identify_start(moiety_trainer *t, moiety_error *err)
{
    if (t->inputs.starts_random) config_fingerprint_set_start(t->config_fingerprint, "random");
    if (!t->inputs.has_start) return MOIETY_OK;
    uint64_t fingerprint;
    const moiety_status status = start_fingerprint(&fingerprint, &t->start, t->world, err);
    if (!status)
        config_fingerprint_set_start(t->config_fingerprint, checksum_text(fingerprint).text);
    return status;
}

static moiety_status compare_inputs(moiety_trainer *t, moiety_error *err)
{
    if (!t->world) return MOIETY_OK;
    return require_same_settings(
        t->world, config_fingerprint_for_ranks(t->config_fingerprint, &t->inputs), err);
}

/* A copy that has a run's state goes by that run's starting weights, and not by its own. */
static moiety_status inherit_start(moiety_trainer *t, moiety_error *err)
{
    (void)err;
    if (record_of_copy(t))
        config_fingerprint_take_start(t->config_fingerprint, record_of_copy(t)->settings);
    return MOIETY_OK;
}

static moiety_status verify_start(const moiety_trainer *t, moiety_error *err)
{
    if (!t->inputs.has_start || t->inputs.copy) return MOIETY_OK;
    model_origin origin;
    /* Weights outlive a record that cannot be read. */
    if (origin_find(&origin, t->inputs.start.text, NULL) == MOIETY_NO_MEMORY)
        return FAIL_MEMORY(err);
    const moiety_status status = origin_verify(&origin, (verification){.world = t->world}, err);
    record_free(&origin.record);
    return run_prefix_error(t->run, "model.from", status, err);
}

static moiety_status begin(moiety_trainer *t, moiety_error *err)
{
    moiety_status status = verify_start(t, err);
    if (!status) status = resources_allocate(t, err);
    if (status) return status;
    if (t->inputs.has_start)
        status = reader_load(&t->start, &t->zero.weights, err);
    else
        flat_buffer_init_random(&t->zero.weights, (uint64_t)t->run->train.seed);
    optimizer_init_ema(&t->optimizer);
    return status;
}

static moiety_status fill_shards(moiety_trainer *t, moiety_error *err)
{
    const moiety_status status = resumes(t) ? resume_load(t, err) : begin(t, err);
    reader_close(&t->start);
    record_free(&t->saved);
    return status;
}

/* New moments are zero everywhere as it is. */
static moiety_status spread_shards(moiety_trainer *t, moiety_error *err)
{
    for (state_part part = 0; part < PART_COUNT; part++) {
        const flat_buffer *s = optimizer_part(&t->optimizer, part);
        if (s && (resumes(t) || part_is_model(part))) flat_buffer_all_gather(s, s->trainable_only);
    }
    return device_transport_finish(t->layout.mesh.tensors, t->world, err);
}

/* False for a run that is over and has nothing to set aside. */
static bool will_write(const moiety_trainer *t)
{
    return t->folder.newest < t->last_step || t->folder.newest != t->folder.found ||
           t->validation_is_pending;
}

/* For rank 0. */
static moiety_status take_over_folder(moiety_trainer *t, moiety_error *err)
{
    moiety_status status = run_folder_tidy(&t->folder, t->last_step, &t->notes, err);
    if (!status) status = retention_resume(t, err);
    if (status || !will_write(t)) return status;
    status = run_folder_sign(&t->folder, err);
    return status ? status : retention_record(t, err);
}

static moiety_status claim_folder(moiety_trainer *t, moiety_error *err)
{
    moiety_status status = trainer_is_rank_zero(t) ? run_folder_claim(&t->folder, err) : MOIETY_OK;
    status = moiety_comm_agree(t->world, status, err);
    if (!status && will_write(t))
        status = require_same_folder(t->world, &t->folder.place, PARTIAL_NAME, err);
    if (!status && trainer_is_rank_zero(t)) status = take_over_folder(t, err);
    status = moiety_comm_agree(t->world, status, err);
    if (status == MOIETY_IO_FAILED) {
        error_append(err, "; choose a folder that can be written");
        status = MOIETY_BAD_INPUT;
    }
    return status == MOIETY_RANK_LOST ? status
                                      : run_prefix_error(t->run, "output.dir", status, err);
}

/* Only rank 0 has read the log, and so knows whether a validation is pending. */
static moiety_status announce_resumption(moiety_trainer *t, moiety_error *err)
{
    int64_t is_pending = t->validation_is_pending;
    comm_sum(t->world, &is_pending, sizeof is_pending, "the check for a pending validation");
    t->validation_is_pending = is_pending;
    return resumes(t) ? resume_note_end(t, err) : MOIETY_OK;
}

static moiety_status open_log(moiety_trainer *t, moiety_error *err)
{
    if (!trainer_is_rank_zero(t) || !will_write(t)) return MOIETY_OK;
    const model_spec *spec = &t->inputs.spec;
    const logger_request request = {run_folder_path(&t->folder), resumes(t) ? t->at.step : -1,
                                    spec->layers, spec->moe.experts, t->run->output.tensorboard};
    return logger_open(&t->logger, request, &t->notes, err);
}

static moiety_status save_start(moiety_trainer *t, moiety_error *err)
{
    return moiety_trainer_done(t) && t->folder.newest < t->at.step ? moiety_trainer_save(t, err)
                                                                   : MOIETY_OK;
}

static moiety_status open_run(moiety_trainer *t, moiety_error *err)
{
    typedef moiety_status phase(moiety_trainer *, moiety_error *);
    static phase *const phases[] = {compare_runs,
                                    resources_open_device,
                                    look_at_folder,
                                    resume_choose,
                                    read_model,
                                    compare_models,
                                    resources_describe_model,
                                    resources_plan,
                                    open_start,
                                    find_data,
                                    tokenize_data,
                                    read_data,
                                    count_steps,
                                    identify_start,
                                    compare_inputs,
                                    inherit_start,
                                    fill_shards,
                                    spread_shards,
                                    claim_folder,
                                    announce_resumption,
                                    open_log,
                                    save_start};
    moiety_status status = MOIETY_OK;
    for (size_t i = 0; !status && i < COUNT_OF(phases); i++)
        status = moiety_comm_agree(t->world, phases[i](t, err), err);
    /* A default that was taken can be the cause, and there is no trainer left to ask for notes. */
    for (size_t i = 0; status && i < t->notes.count; i++)
        error_append(err, "\n  note: %s", t->notes.items[i]);
    if (status) held_folder_reword(&t->folder.place, err);
    t->saved_at = machine_seconds();
    return status;
}

static moiety_status open_trainer(moiety_trainer **out, const moiety_run *run,
                                  const moiety_model *copy, moiety_comm *world, moiety_error *err)
{
    *out = NULL;
    moiety_error unread;
    if (!err) err = &unread; /* another rank may want the message */
    if (world) world->timeout = run->parallel.timeout;
    moiety_trainer *t = calloc(1, sizeof *t);
    moiety_status status = moiety_comm_agree(world, t ? MOIETY_OK : FAIL_MEMORY(err), err);
    if (t && !status) {
        t->run = run;
        t->inputs.copy = copy;
        t->world = world;
        const fenv_t callers = float_mode_pin();
        status = open_run(t, err);
        t->inputs.copy = NULL;
        float_mode_restore(&callers);
    }
    if (status)
        moiety_trainer_free(t);
    else
        *out = t;
    return status;
}

moiety_status moiety_trainer_open(moiety_trainer **out, const moiety_run *run, moiety_comm *world,
                                  moiety_error *err)
{
    return open_trainer(out, run, NULL, world, err);
}

moiety_status moiety_trainer_open_from(moiety_trainer **out, const moiety_run *run,
                                       const moiety_model *model, moiety_comm *world,
                                       moiety_error *err)
{
    *out = NULL;
    moiety_error unread;
    if (!err) err = &unread; /* another rank may want the message */
    moiety_status status =
        model ? MOIETY_OK : REFUSE(err, "there is no model to start from; give every rank a copy");
    status = moiety_comm_agree(world, status, err);
    return status ? status : open_trainer(out, run, model, world, err);
}

void moiety_trainer_free(moiety_trainer *t)
{
    if (!t) return;
    commit_free(&t->saving);
    standby_free(t);
    logger_close(&t->logger);
    run_folder_close(&t->folder);
    reader_close(&t->start);
    record_free(&t->saved);
    if (t->tensors.direct) t->tensors.direct->close(t->tensors.direct);
    resources_free(t);
    param_table_free(&t->params);
    device_close(t->dev);
    data_split_clear(&t->files);
    inputs_free(&t->inputs);
    json_object_put(t->config_fingerprint);
    json_object_put(t->latest_line);
    text_list_clear(&t->notes);
    free(t);
}
