/* Going on from where a run stood. */
#include "train/resume.h"

#include "optim/schedule.h"
#include "train/config_fingerprint.h"
#include "train/rank_consistency.h"
#include "train/resources.h"

/* Only rank 0 judges: what another rank cannot read may just be out of its sight. */
static moiety_status skim(moiety_trainer *t, moiety_error *err)
{
    trainer_name_checkpoint(t);
    const char *path = t->checkpoint.text;
    record_free(&t->saved);
    const moiety_status read = record_read(&t->saved, path, err);
    moiety_status status = trainer_is_rank_zero(t) ? read : MOIETY_OK;
    if (!status && trainer_is_rank_zero(t) && t->saved.progress.step != t->folder.newest)
        status = DAMAGED(err, "%s is damaged or misnamed: it holds step %lld", path,
                         (long long)t->saved.progress.step);
    if (!status && trainer_is_rank_zero(t))
        status = manifest_verify(t->saved.manifest, path, (verification){.skims = true}, err);
    status = moiety_comm_agree(t->world, status, err);
    if (!status && read == MOIETY_DAMAGED) status = refuse_other_folder(t->folder.place.name, err);
    return moiety_comm_agree(t->world, status ? status : read, err);
}

/* `err` says what is wrong with the newest. */
static moiety_status pass_over(moiety_trainer *t, moiety_error *err)
{
    moiety_status status =
        moiety_comm_agree(t->world, text_list_add(&t->notes, err, "%s", err->message), err);
    if (!status) status = run_folder_skip_newest(&t->folder, err);
    if (status || t->folder.newest >= 0) return status;
    return DAMAGED(err,
                   "no checkpoint in %s is whole, and nothing was changed; restore one from a copy "
                   "or, to start afresh, choose another output.dir",
                   t->folder.place.name);
}

moiety_status resume_choose(moiety_trainer *t, moiety_error *err)
{
    moiety_status status = MOIETY_OK;
    while (!status && t->folder.newest >= 0) {
        status = skim(t, err);
        if (status != MOIETY_DAMAGED) break;
        status = pass_over(t, err);
    }
    return status;
}

bool resumes_from_checkpoint(const moiety_trainer *t)
{
    return t->folder.newest >= (record_of_copy(t) ? record_of_copy(t)->progress.step : 0);
}

static const char *source_name(const moiety_trainer *t)
{
    return resumes_from_checkpoint(t) ? t->checkpoint.text : t->inputs.copy->name.text;
}

static const checkpoint_record *source_record(const moiety_trainer *t)
{
    return resumes_from_checkpoint(t) ? &t->saved : &t->inputs.copy->record;
}

static bool source_has(const moiety_trainer *t, state_part part)
{
    if (resumes_from_checkpoint(t)) return part == PART_WEIGHTS || checkpoint_has(&t->saved, part);
    return t->inputs.copy->parts[part].plan;
}

/* Moments are kept only for the tensors that learn, and all share one count. */
static bool moments_fit(const moiety_trainer *t)
{
    json_object *then = json_object_object_get(source_record(t)->settings, FREEZE_KEY);
    return then ? json_object_equal(then, json_object_object_get(t->config_fingerprint, FREEZE_KEY))
                : t->run->model.freeze.count == 0;
}

static moiety_status load_part(moiety_trainer *t, state_part part, const flat_buffer *into,
                               moiety_error *err)
{
    if (resumes_from_checkpoint(t))
        return checkpoint_load(t->checkpoint.text, &t->saved, part, into, err);
    tensor_reader reader;
    moiety_status status =
        reader_open_buffer(&reader, &t->inputs.copy->parts[part], &t->params, err);
    if (!status) status = reader_load(&reader, into, err);
    reader_close(&reader);
    return moiety_comm_agree(t->world, status, err);
}

static bool has_earlier_data_rules(const moiety_trainer *t)
{
    const checkpoint_record *record = source_record(t);
    return record->data_version < DATA_VERSION &&
           !json_object_equal(json_object_object_get(record->settings, "data.train"),
                              json_object_object_get(t->config_fingerprint, "data.train"));
}

/* When this version makes other sequences of the same files, a run by epochs stays as far through
 * its epochs as it was, so that it is not cut short. */
static void keep_place_in_epochs(moiety_trainer *t)
{
    const json_object *settings = source_record(t)->settings;
    if (!t->run->train.epochs || !json_object_object_get(settings, "train.epochs") ||
        !has_earlier_data_rules(t))
        return;
    const int64_t then = config_fingerprint_epoch_sequences(settings),
                  now = t->inputs.train_order.count;
    if (then <= 0) return;
    const double part = (double)(t->at.position % then) / (double)then;
    const int64_t whole = min_i64(t->at.position / then, t->run->train.epochs);
    t->at.position = whole * now + (int64_t)(part * (double)now);
}

/* A part that is lacking was turned on by an accepted change, and starts as it would in a new run.
 */
static moiety_status load_state(moiety_trainer *t, moiety_error *err)
{
    const checkpoint_record *record = source_record(t);
    t->at = record->progress;
    keep_place_in_epochs(t);
    trainer_count_steps(t);
    t->optimizer.updates = record->updates;
    moiety_status status = MOIETY_OK;
    for (state_part part = 0; !status && part < PART_COUNT; part++) {
        const flat_buffer *into = optimizer_part(&t->optimizer, part);
        if (!into) continue;
        if (source_has(t, part) && (part_is_model(part) || moments_fit(t)))
            status = load_part(t, part, into, err);
        else if (part == PART_EMA)
            optimizer_init_ema(&t->optimizer);
        else
            t->optimizer.updates = 0; /* the moment stays zero */
    }
    if (!status && resumes_from_checkpoint(t))
        run_folder_set_own(&t->folder, t->folder.newest, t->saved.manifest);
    return status;
}

/* Returns the bytes of the weights as this run would save them, without the files' headers. */
static int64_t saved_weight_bytes(const param_table *params)
{
    int64_t bytes = 0;
    for (const param_info *p = params->entries; p < params->entries + params->count; p++)
        bytes += (int64_t)dtype_bytes(p->saved_type, param_size(p));
    return bytes;
}

static const char *caveat(const moiety_trainer *t)
{
    if (source_record(t)->numerics != NUMERICS_VERSION)
        return ", saved by a version that rounds differently";
    if (!resumes_from_checkpoint(t)) return "";
    if (moments_fit(t) && manifest_bytes(t->saved.manifest, names_of(PART_WEIGHTS).stem) <
                              saved_weight_bytes(&t->params))
        return ", whose weights were rounded to a narrower type";
    return t->inputs.copy ? ", and not from the copied model" : "";
}

static moiety_status note_resumption(moiety_trainer *t, const text_list *changes, moiety_error *err)
{
    const char *name = source_name(t);
    const checkpoint_record *record = source_record(t);
    const long long steps = t->steps;
    if (t->at.step >= t->last_step) return MOIETY_OK;
    moiety_status status = text_list_add(&t->notes, err, "resuming from %s%s", name, caveat(t));
    for (size_t i = 0; !status && i < changes->count; i++)
        status = text_list_add(&t->notes, err, "accepted: %s", changes->items[i]);
    if (!status && !moments_fit(t))
        status = text_list_add(
            &t->notes, err, "with another model.freeze, the optimizer's moments start from zero");
    if (status || record->steps == steps || t->run->optimizer.schedule == SCHEDULE_CONSTANT)
        return status;
    return text_list_add(&t->notes, err,
                         "%s was %lld and is now %lld; from here the rate follows the "
                         "schedule of %lld steps",
                         t->run->train.epochs ? "the count of steps" : "train.steps",
                         (long long)record->steps, steps, steps);
}

moiety_status resume_note_end(moiety_trainer *t, moiety_error *err)
{
    const char *name = source_name(t);
    if (t->at.step < t->last_step) return MOIETY_OK;
    if (t->validation_is_pending)
        return text_list_add(&t->notes, err, "resuming from %s, which is still to be validated",
                             name);
    if (t->at.step >= t->steps)
        return text_list_add(&t->notes, err,
                             "the run is already finished, at %s; raise %s to go on", name,
                             length_key(t->run));
    return text_list_add(
        &t->notes, err,
        "the run has already reached train.stop_at, at %s; set train.stop_at=0 to go on", name);
}

/* The files may be the same, and the user needs to hear why their ids are not. */
static moiety_status explain_other_data(const moiety_trainer *t, moiety_status status,
                                        moiety_error *err)
{
    if (status != MOIETY_BAD_INPUT || !has_earlier_data_rules(t)) return status;
    error_append(
        err, "\nAn earlier version of moiety saved it, and the same files can now give other "
             "ids: begin and end tokens are no longer doubled, the tokenizer's class and all of "
             "tokenizer_config.json count as in transformers, a file that several globs match "
             "counts once, "
             "and validation files and examples without a target are left out. If the files are "
             "unchanged, "
             "--accept-changes goes on from this step with the corrected data.");
    return status;
}

/* Saving may rewrite a tokenizer's files, with the same ids. So a tokenizer that comes from the
 * run's own state is the one that the run began with, whatever its fingerprint. */
static void inherit_tokenizer(moiety_trainer *t)
{
    static const char key[] = "data.tokenizer";
    const run_inputs *in = &t->inputs;
    json_object *saved = json_object_object_get(source_record(t)->settings, key);
    const bool is_own = record_of_copy(t) || (!in->has_start && !in->starts_random);
    if (saved && is_own && !t->run->data.tokenizer && in->tokenizer.kind == TOKENIZER_OTHER)
        json_object_object_add(t->config_fingerprint, key, json_copy(saved));
}

static moiety_status attempt(moiety_trainer *t, moiety_error *err)
{
    text_list changes = {0};
    inherit_tokenizer(t);
    moiety_status status =
        config_fingerprint_check(t->config_fingerprint, source_record(t)->settings, source_name(t),
                                 t->run->accepts_changes, &changes, err);
    status = explain_other_data(t, status, err);
    /* The folder's checkpoints will make way for this run's, so they must not be another's. */
    if (!status && trainer_has_checkpoint(t) && !resumes_from_checkpoint(t) &&
        !t->run->accepts_changes)
        status = config_fingerprint_check(t->config_fingerprint, t->saved.settings,
                                          t->checkpoint.text, false, &changes, err);
    status = moiety_comm_agree(t->world, status, err);
    if (!status) status = load_state(t, err);
    if (!status) status = moiety_comm_agree(t->world, note_resumption(t, &changes, err), err);
    text_list_clear(&changes);
    return status;
}

moiety_status resume_load(moiety_trainer *t, moiety_error *err)
{
    moiety_status status = moiety_comm_agree(t->world, resources_allocate(t, err), err);
    while (!status && (status = attempt(t, err)) == MOIETY_DAMAGED) {
        status = pass_over(t, err);
        if (!status) status = resume_choose(t, err);
        if (!status) status = resources_reallocate(t, err);
    }
    return status;
}
