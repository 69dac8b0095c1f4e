/* A run's data. */
#include "train/data.h"

#include "base/machine.h"
#include "data/files.h"
#include "train/vision.h"

#include <math.h>
#include <unistd.h>

static file_path cache_of(const moiety_run *run)
{
    return run->data.cache ? path_trimmed(run->data.cache) : path_join(run->output.dir, "tokens");
}

static data_rules rules_of(const run_inputs *in, const moiety_run *run, const char *cache)
{
    return (data_rules){&in->tokenizer,  in->spec.vocab,      first_end_id(&in->spec),
                        run->data.dtype, "data.dtype=uint16", cache,
                        .threads = 1};
}

static moiety_status open_both(corpus *train, corpus *valid, const moiety_run *run,
                               const data_rules *rules, moiety_error *err)
{
    const char *key = "data.train";
    moiety_status status = corpus_open(train, &run->data.train, rules, err);
    if (!status) {
        key = "data.valid";
        status = corpus_open(valid, &run->data.valid, rules, err);
    }
    if (status == MOIETY_IO_FAILED)
        error_append(err, "; token ids are cached in %s, and data.cache names another folder",
                     rules->cache);
    return run_blame(run, key, status, err);
}

typedef struct {
    const moiety_run *run;
    moiety_comm *world;
    double last_word;
} preparation;

/* Collective: tells all ranks whether rank 0 is still at it. */
static bool is_busy(moiety_comm *world, bool busy)
{
    int64_t word = busy;
    comm_sum(world, &word, sizeof word, "the wait for the data to be tokenized");
    return word && !comm_lost(world);
}

static void report_progress(void *user, int64_t done, int64_t total)
{
    preparation *p = user;
    if (p->run->report && done > 0) p->run->report(p->run->user, done, total);
    if (machine_seconds() - p->last_word < fmin(1, p->run->parallel.timeout / 8)) return;
    is_busy(p->world, true);
    p->last_word = machine_seconds();
}

moiety_status data_prepare(const run_inputs *in, const moiety_run *run, moiety_comm *world,
                           int threads, text_list *notes, moiety_error *err)
{
    if (is_classifier(&in->spec)) return MOIETY_OK;
    if (moiety_comm_rank(world) > 0) {
        while (is_busy(world, false)) continue;
        return MOIETY_OK;
    }
    const file_path cache = cache_of(run);
    const bool had_cache = path_exists(cache.text), had_folder = path_exists(run->output.dir);
    data_rules rules = rules_of(in, run, cache.text);
    rules.threads = threads ? threads : cpu_default_threads(machine_cores());
    rules.progress = &(tally){report_progress, &(preparation){run, world, machine_seconds()}};
    rules.notes = notes;
    const moiety_status status = open_both(NULL, NULL, run, &rules, err);
    /* These leave a folder that has anything in it. */
    if (status && !had_cache) rmdir(cache.text);
    if (status && !had_folder) rmdir(run->output.dir);
    is_busy(world, false);
    return status;
}

/* Refuses data that has nothing to predict, and remarks on examples that do not fit. */
static moiety_status check_order(const sequence_order *order, const text_list *paths,
                                 const char *key, bool tail, text_list *notes, moiety_error *err)
{
    const corpus *c = order->corpus;
    const order_counts size = order_size(order, (range){0, c->example_count ? order->count : 0});
    const char *others = paths->count > 1 ? " with the other files" : "";
    if (order->count == 0)
        return REFUSE(err,
                      "too little data: %s%s holds %lld tokens, and one sequence needs %lld; "
                      "give more data%s",
                      paths->items[0], others, (long long)c->stream.length,
                      tail ? 2 : (long long)order->length + 1,
                      tail ? "" : ", or lower data.seq_len");
    if (c->example_count && size.targets == 0)
        return REFUSE(err, "%s%s has nothing to predict; %s", paths->items[0], others,
                      size.cut ? "raise data.seq_len, which the prompts alone fill"
                               : "give completions that are not empty");
    if (size.cut == 0) return MOIETY_OK;
    return text_list_add(notes, err,
                         "%lld of the %lld examples in %s are longer than data.seq_len, "
                         "and lose their end",
                         (long long)size.cut, (long long)c->example_count, key);
}

static moiety_status open_text(run_inputs *in, const moiety_run *run, text_list *notes,
                               moiety_error *err)
{
    const file_path cache = cache_of(run);
    const data_rules rules = rules_of(in, run, cache.text);
    moiety_status status = open_both(&in->train, &in->valid, run, &rules, err);
    if (status) return status;
    const bool by_epochs = run->train.epochs > 0;
    in->train_order = order_of(&in->train, run->data.seq_len, by_epochs);
    in->valid_order = order_of(&in->valid, run->data.seq_len, true);
    status = check_order(&in->train_order, &run->data.train, "data.train", by_epochs, notes, err);
    if (status) return run_blame(run, "data.train", status, err);
    if (run->data.valid.count)
        status = check_order(&in->valid_order, &run->data.valid, "data.valid", true, notes, err);
    return status ? run_blame(run, "data.valid", status, err)
                  : inputs_prepare_saving(in, run, notes, err);
}

moiety_status data_open(run_inputs *in, const moiety_run *run, text_list *notes, moiety_error *err)
{
    const moiety_status status =
        is_classifier(&in->spec) ? vision_open_data(in, run, err) : open_text(in, run, notes, err);
    if (status) return status;
    if (run->data.shuffle)
        in->train_order = order_shuffled(in->train_order, (uint64_t)run->train.seed);
    if (run->train.epochs || in->train_order.count >= run->train.global_batch) return MOIETY_OK;
    return text_list_add(notes, err,
                         "data.train holds only %lld sequences, fewer than train.global_batch, so "
                         "every step repeats some",
                         (long long)in->train_order.count);
}
