/* Computes a model's loss on data files, and a classifier's accuracy. */
#include "infer/model.h"

#include "base/float_mode.h"
#include "base/integer.h"
#include "base/machine.h"
#include "data/files.h"
#include "data/image_files.h"
#include "parallel/pipeline.h"

#include <math.h>

static int64_t default_length(const moiety_model *m)
{
    enum { MAX_DEFAULT_LENGTH = 1024 };
    if (m->trained_length > 0) return m->trained_length;
    const int64_t positions =
        json_as_int(json_object_object_get(m->config.values, "max_position_embeddings"));
    return positions > 0 ? min_i64(positions, MAX_DEFAULT_LENGTH) : MAX_DEFAULT_LENGTH;
}

static moiety_status run_evaluation(moiety_model *m, const sequence_order *order,
                                    int64_t max_length, moiety_progress_callback progress,
                                    void *user, eval_result *totals, moiety_error *err)
{
    enum { BATCH_TOKENS = 2048 };
    const runner_limits limits = {
        .sequences = clamp_i64(BATCH_TOKENS / max_length, 1, order->count), .length = max_length};
    runner r;
    moiety_status status = model_open_runner(m, &r, limits, "use shorter sequences", err);
    if (!status) *totals = pipeline_evaluate(&r, order, progress, user);
    if (!status && r.data_status)
        status = FAIL(err, r.data_status, "%s; run the command again", r.data_error.message);
    if (!status && !isfinite(totals->loss))
        status =
            FAIL(err, MOIETY_DIVERGED,
                 "the loss of %s is not finite; its weights hold NaN or huge values", m->name.text);
    runner_free(&r);
    return status;
}

static moiety_status reject_no_targets(const corpus *c, const char *path, moiety_error *err)
{
    if (c->example_count == 0)
        return REFUSE(err, "too little data: %s holds %lld tokens, and a loss needs 2; give more",
                      path, (long long)c->stream.length);
    return REFUSE(err,
                  "%s has nothing to predict; give completions that are not empty, and "
                  "sequences that are longer than the prompts",
                  path);
}

moiety_status moiety_model_evaluate(moiety_model *m, const char *const *data, size_t data_count,
                                    const char *id_type, int64_t seq_len,
                                    moiety_progress_callback progress, void *user,
                                    moiety_evaluation *result, moiety_error *err)
{
    const model_spec *spec = &m->params.spec;
    const data_rules rules = {
        &m->tokenizer,
        spec->vocab,
        first_end_id(spec),
        id_type ? raw_type_named(id_type) : 0,
        "--dtype uint16",
        .threads = m->threads ? m->threads : cpu_default_threads(machine_cores())};
    if (task_of(spec)->input != INPUT_TEXT) return model_require_text(m, err);
    if (seq_len < 0)
        return REFUSE(err, "the sequence length is %lld; use 1 or more", (long long)seq_len);
    if (data_count == 0) return REFUSE(err, "there is no data; name a file");
    if (rules.raw_type < 0)
        return REFUSE(err,
                      "the type of the ids in .bin files is given as '%s'; use one of " RAW_TYPES,
                      id_type);
    const fenv_t caller_fenv = float_mode_pin();
    corpus c;
    moiety_status status = corpus_open(&c, &(text_list){(char **)data, data_count}, &rules, err);
    const sequence_order order = order_of(&c, seq_len ? seq_len : default_length(m), true);
    const order_counts size = order_size(&order, (range){0, status ? 0 : order.count});
    *result = (moiety_evaluation){NAN, size.targets, order.length, size.cut};
    if (!status && size.targets == 0) status = reject_no_targets(&c, data[0], err);
    eval_result totals = {NAN};
    if (!status) status = run_evaluation(m, &order, size.longest, progress, user, &totals, err);
    result->loss = totals.loss;
    corpus_close(&c);
    float_mode_restore(&caller_fenv);
    return status;
}

moiety_status moiety_model_evaluate_images(moiety_model *m, const char *const *images,
                                           size_t image_count, const char *const *labels,
                                           size_t label_count, moiety_progress_callback progress,
                                           void *user, moiety_classification *result,
                                           moiety_error *err)
{
    const model_spec *spec = &m->params.spec;
    if (task_of(spec)->input != INPUT_IMAGES)
        return REFUSE(
            err, "%s is a language model, and cannot read images or labels; evaluate it on text",
            m->name.text);
    if (image_count == 0) return REFUSE(err, "there is no data; name a file");
    const fenv_t caller_fenv = float_mode_pin();
    const image_sources from = {&(text_list){(char **)images, image_count},
                                &(text_list){(char **)labels, label_count}, "--labels labels.npy"};
    corpus c = {0};
    moiety_status status = images_open(&c.images, from, &spec->image, spec->vocab, err);
    const sequence_order order = order_of(&c, image_tokens(&spec->image), true);
    eval_result totals = {NAN, NAN};
    if (!status) status = run_evaluation(m, &order, order.length, progress, user, &totals, err);
    *result = (moiety_classification){totals.loss, totals.accuracy, order.count};
    corpus_close(&c);
    float_mode_restore(&caller_fenv);
    return status;
}
