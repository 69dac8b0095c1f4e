/* The data source of a language model, which reads text and token files. */
#include "train/data_source.h"

#include "base/folder.h"
#include "base/machine.h"
#include "data/cache.h"
#include "data/files.h"
#include "formats/text_file.h"
#include "train/text_tokenizer.h"

#include <math.h>
#include <unistd.h>

static file_path cache_folder(const moiety_run *run)
{
    return run->data.cache ? path_trimmed(run->data.cache) : path_join(run->output.dir, "tokens");
}

static data_rules rules_of(const run_inputs *in, const moiety_run *run, const char *cache)
{
    return (data_rules){&in->tokenizer,  in->spec.vocab,      first_end_id(&in->spec),
                        run->data.dtype, "data.dtype=uint16", cache,
                        .threads = 1};
}

static moiety_status open_splits(corpus *train, corpus *valid, const data_split *files,
                                 const moiety_run *run, const data_rules *rules, moiety_error *err)
{
    int split = TRAIN_FILES;
    moiety_status status = corpus_open_files(train, &files->paths[split], rules, err);
    if (!status) {
        split = VALID_FILES;
        status = corpus_open_files(valid, &files->paths[split], rules, err);
    }
    if (status == MOIETY_IO_FAILED)
        error_append(err, "; token ids are cached in %s, and data.cache names another folder",
                     rules->cache);
    return run_prefix_error(run, data_key(split), status, err);
}

typedef struct {
    const moiety_run *run;
    moiety_comm *world;
    double last_heartbeat;
} tokenizing_state;

/* Collective: returns whether rank 0 is still tokenizing. Each call restarts the time-out of the
 * waiting ranks. */
static bool heartbeat(moiety_comm *world, bool busy)
{
    int64_t flag = busy;
    comm_sum(world, &flag, sizeof flag, "the wait for the data to be tokenized");
    return flag && !comm_lost(world);
}

static void report_progress(void *user, int64_t done, int64_t total)
{
    tokenizing_state *p = user;
    if (p->run->on_progress && done > 0) p->run->on_progress(p->run->progress_user, done, total);
    if (machine_seconds() - p->last_heartbeat < fmin(1, p->run->parallel.timeout / 8)) return;
    heartbeat(p->world, true);
    p->last_heartbeat = machine_seconds();
}

static moiety_status tokenize_into_cache(const run_inputs *in, const data_split *files,
                                         const moiety_run *run, moiety_comm *world, int threads,
                                         text_list *notes, moiety_error *err)
{
    if (moiety_comm_rank(world) > 0) {
        while (heartbeat(world, false)) continue;
        return MOIETY_OK;
    }
    const file_path cache = cache_folder(run);
    const bool had_cache = path_exists(cache.text), had_folder = path_exists(run->output.dir);
    data_rules rules = rules_of(in, run, cache.text);
    rules.threads = threads ? threads : cpu_default_threads(machine_cores());
    rules.progress =
        &(progress_counter){report_progress, &(tokenizing_state){run, world, machine_seconds()}};
    rules.notes = notes;
    cache_sweep(cache.text);
    const moiety_status status = open_splits(NULL, NULL, files, run, &rules, err);
    /* rmdir removes only empty folders. */
    if (status && !had_cache) rmdir(cache.text);
    if (status && !had_folder) rmdir(run->output.dir);
    heartbeat(world, false);
    return status;
}

/* Refuses data that has nothing to predict. */
static moiety_status check_order(const sequence_order *order, const text_list *paths,
                                 int64_t dropped, bool keeps_tail, moiety_error *err)
{
    const char *others = paths->count > 1 ? " with the other files" : "";
    if (order->count) return MOIETY_OK;
    if (dropped)
        return REFUSE(err,
                      "%s%s has nothing to predict; raise data.seq_len if the prompts alone fill "
                      "it, and give completions that are not empty",
                      paths->items[0], others);
    return REFUSE(err,
                  "too little data: %s%s holds %lld tokens, and one sequence needs %lld; "
                  "give more data%s",
                  paths->items[0], others, (long long)order->corpus->stream.length,
                  keeps_tail ? 2 : (long long)order->length + 1,
                  keeps_tail ? "" : ", or lower data.seq_len");
}

static moiety_status note_long_examples(const sequence_order *order, const char *key,
                                        long long dropped, text_list *notes, moiety_error *err)
{
    const long long kept = order->corpus->example_count;
    const long long truncated = order_size(order, (range){order->packed, kept}).cut;
    moiety_status status = MOIETY_OK;
    if (dropped)
        status = text_list_add(notes, err,
                               "%lld of the %lld examples in %s are left out, because they have no "
                               "target: the prompt fills data.seq_len, or the completion is empty",
                               dropped, dropped + kept, key);
    if (status || truncated == 0) return status;
    return text_list_add(notes, err,
                         "%lld of the %lld examples in %s are longer than data.seq_len, "
                         "and are truncated",
                         truncated, dropped + kept, key);
}

static moiety_status make_order(sequence_order *order, corpus *c, const data_split *files,
                                int split, const moiety_run *run, text_list *notes,
                                moiety_error *err)
{
    const bool keeps_tail = split == VALID_FILES || run->train.epochs > 0;
    const int64_t dropped = drop_examples_without_target(c, run->data.seq_len);
    *order = order_of(c, run->data.seq_len, keeps_tail);
    if (files->paths[split].count == 0) return MOIETY_OK;
    moiety_status status = check_order(order, &files->paths[split], dropped, keeps_tail, err);
    if (!status) status = note_long_examples(order, data_key(split), dropped, notes, err);
    return run_prefix_error(run, data_key(split), status, err);
}

static moiety_status open_text(run_inputs *in, const data_split *files, const moiety_run *run,
                               text_list *notes, moiety_error *err)
{
    const file_path cache = cache_folder(run);
    const data_rules rules = rules_of(in, run, cache.text);
    moiety_status status = open_splits(&in->train, &in->valid, files, run, &rules, err);
    if (!status)
        status = make_order(&in->train_order, &in->train, files, TRAIN_FILES, run, notes, err);
    if (!status)
        status = make_order(&in->valid_order, &in->valid, files, VALID_FILES, run, notes, err);
    return status ? status : text_prepare_saving(in, run, notes, err);
}

static moiety_status require_seq_len(const model_spec *spec, const moiety_run *run,
                                     moiety_error *err)
{
    (void)spec;
    if (run->data.seq_len) return MOIETY_OK;
    return REFUSE(err, "%s: data.seq_len is missing; add it, such as `seq_len: 256`", run->path);
}

const data_source text_source = {.noun = "text",
                                 .refused_keys = {"data.train_labels", "data.valid_labels"},
                                 .expand_path = expand_data_path,
                                 .complete_config = text_complete_config,
                                 .check_seq_len = require_seq_len,
                                 .prepare = tokenize_into_cache,
                                 .open = open_text};
