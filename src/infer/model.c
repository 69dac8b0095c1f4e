/* Loading a trained model, and measuring its loss. */
#include "infer/model.h"

#include "base/integer.h"
#include "base/pinned_math.h"
#include "checkpoint/reader.h"
#include "checkpoint/run_folder.h"
#include "model/pipeline.h"

#include <math.h>
#include <stdlib.h>

static moiety_status describe(moiety_model *m, moiety_error *err)
{
    model_spec spec;
    moiety_status status = config_add_folder(&m->config, m->folder.text, err);
    if (!status) status = config_describe(&m->config, &spec, NULL, err);
    if (status) return status;
    const double bytes = count_parameters(&spec, false) * sizeof(float),
                 available = m->dev->memory->available(m->dev);
    if (bytes > available)
        return REFUSE(err,
                      "%s is too big for memory: its weights take %s in fp32, and %s is available; "
                      "free some, or use a larger machine",
                      m->folder.text, text_bytes(bytes).text, text_bytes(available).text);
    return network_init(&m->net, &spec, ALONE, err);
}

static moiety_status read_surroundings(moiety_model *m, moiety_error *err)
{
    checkpoint_record record;
    if (checkpoint_read_record(&record, m->folder.text, NULL) == MOIETY_OK)
        m->trained_length = json_integer_value(json_object_get(record.settings, "data.seq_len"));
    json_decref(record.all);
    tokenizer found;
    const moiety_status status = tokenizer_read(&found, m->folder.text, err);
    m->tokenizer = found.kind;
    tokenizer_free(&found);
    return status;
}

moiety_status moiety_model_load(moiety_model **out, const char *folder, int threads,
                                moiety_error *err)
{
    *out = NULL;
    moiety_model *m = calloc(1, sizeof *m);
    if (!m) return FAIL_MEMORY(err);
    const fenv_t callers = float_mode_pin();
    tensor_reader reader = {0};
    moiety_status status = cpu_open(&m->dev, threads, NULL, err);
    if (!status) status = find_model_folder(&m->folder, folder, err);
    if (!status) status = describe(m, err);
    if (!status) status = read_surroundings(m, err);
    if (!status) status = reader_open(&reader, m->folder.text, "model", &m->net.catalog, err);
    if (!status) status = store_allocate(&m->weights, m->dev, &m->net.placement, WHOLE, err);
    if (!status) status = reader_load(&reader, &m->weights, err);
    reader_close(&reader);
    float_mode_restore(&callers);
    if (status) {
        moiety_model_free(m);
        return status;
    }
    network_bind(&m->net, &m->weights);
    *out = m;
    return MOIETY_OK;
}

void moiety_model_free(moiety_model *m)
{
    if (!m) return;
    store_free(&m->weights);
    network_free(&m->net);
    device_close(m->dev);
    config_free(&m->config);
    free(m);
}

int64_t moiety_model_vocab_size(const moiety_model *m)
{
    return m->net.catalog.spec.vocab;
}

moiety_status model_open_runner(moiety_model *m, runner *r, runner_limits limits, const char *mend,
                                moiety_error *err)
{
    const moiety_status status = runner_plan(r, &m->net, limits, err);
    if (status) return status;
    const double available = m->dev->memory->available(m->dev);
    if ((double)r->worst_bytes > available)
        return REFUSE(
            err, "too big for memory: this takes %s beside the weights, and %s is available; %s",
            text_bytes((double)r->worst_bytes).text, text_bytes(available).text, mend);
    return runner_allocate(r, m->dev, err);
}

static int64_t default_length(const moiety_model *m)
{
    enum { LONGEST_DEFAULT = 1024 };
    if (m->trained_length > 0) return m->trained_length;
    const json_int_t positions =
        json_integer_value(json_object_get(m->config.values, "max_position_embeddings"));
    return positions > 0 ? min_i64(positions, LONGEST_DEFAULT) : LONGEST_DEFAULT;
}

static moiety_status measure(moiety_model *m, const token_stream *stream,
                             moiety_progress_callback report, void *user, moiety_evaluation *result,
                             moiety_error *err)
{
    enum { BATCH_TOKENS = 2048 };
    const int64_t length = min_i64(result->seq_len, result->tokens);
    const sequence_order order = order_for_measuring(stream, length);
    const runner_limits limits = {.sequences = clamp_i64(BATCH_TOKENS / length, 1, order.count),
                                  .length = length};
    runner r;
    moiety_status status = model_open_runner(m, &r, limits, "use shorter sequences", err);
    if (!status) result->loss = pipeline_mean_loss(&r, &order, report, user);
    if (!status && !isfinite(result->loss))
        status = FAIL(err, MOIETY_DIVERGED,
                      "the loss of %s is not finite; its weights hold NaN or huge values",
                      m->folder.text);
    runner_free(&r);
    return status;
}

moiety_status moiety_model_evaluate(moiety_model *m, const char *const *data, size_t data_count,
                                    int64_t seq_len, moiety_progress_callback report, void *user,
                                    moiety_evaluation *result, moiety_error *err)
{
    if (seq_len < 0)
        return REFUSE(err, "the sequence length is %lld; use 1 or more", (long long)seq_len);
    if (data_count == 0) return REFUSE(err, "there is no data; name a file");
    const fenv_t callers = float_mode_pin();
    token_stream stream;
    const text_list patterns = {(char **)data, data_count};
    moiety_status status =
        stream_open(&stream, &patterns, moiety_model_vocab_size(m), m->tokenizer, err);
    if (!status && stream.length < 2)
        status = REFUSE(err, "too little data: %s holds %lld tokens, and a loss needs 2; give more",
                        data[0], (long long)stream.length);
    *result = (moiety_evaluation){NAN, stream.length - 1, seq_len ? seq_len : default_length(m)};
    if (!status) status = measure(m, &stream, report, user, result, err);
    stream_close(&stream);
    float_mode_restore(&callers);
    return status;
}
