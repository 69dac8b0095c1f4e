/* Measuring a model's loss. */
#include "infer/model.h"

#include "base/integer.h"
#include "base/pinned_math.h"
#include "model/pipeline.h"

#include <math.h>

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
        status =
            FAIL(err, MOIETY_DIVERGED,
                 "the loss of %s is not finite; its weights hold NaN or huge values", m->name.text);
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
        stream_open(&stream, &patterns, moiety_model_vocab_size(m), m->tokenizer.kind, err);
    if (!status && stream.length < 2)
        status = REFUSE(err, "too little data: %s holds %lld tokens, and a loss needs 2; give more",
                        data[0], (long long)stream.length);
    *result = (moiety_evaluation){NAN, stream.length - 1, seq_len ? seq_len : default_length(m)};
    if (!status) status = measure(m, &stream, report, user, result, err);
    stream_close(&stream);
    float_mode_restore(&callers);
    return status;
}
