/* Runs one sequence with a KV cache, to compute its logits or to generate a continuation. */
#include "base/float_mode.h"
#include "base/integer.h"
#include "infer/model.h"
#include "infer/sample.h"
#include "tokenizer/decoder.h"
#include "tokenizer/encoder.h"

#include <stdlib.h>
#include <string.h>

enum { PREFILL_CHUNK = 256, MAX_POSITIONS = 1 << 24 };

static moiety_status open_runner_with_cache(moiety_model *m, runner *r, int64_t positions,
                                            int64_t logit_rows, moiety_error *err)
{
    *r = (runner){0};
    if (positions > MAX_POSITIONS)
        return REFUSE(err, "a sequence can have at most %d tokens; ask for fewer", MAX_POSITIONS);
    const int64_t length = min_i64(PREFILL_CHUNK, positions);
    const runner_limits limits = {.sequences = 1,
                                  .length = length,
                                  .cached = positions,
                                  .logit_rows = min_i64(logit_rows, length)};
    return model_open_runner(m, r, limits, "ask for fewer tokens", err);
}

/* Runs the forward pass on `ids`, and appends them to the KV cache from position `past`. Writes the
 * logits of every position if `all_positions` is set, and otherwise only those of the last. */
static void forward_with_cache(runner *r, int64_t past, const int32_t *ids, int64_t count,
                               bool all_positions, float *logits)
{
    const int64_t vocab = r->stage.model->params->spec.vocab;
    for (int64_t done = 0; done < count; done += PREFILL_CHUNK) {
        const int64_t length = min_i64(PREFILL_CHUNK, count - done);
        batch_clear(&r->microbatches->batch, past + done);
        batch_add(&r->microbatches->batch, length);
        memcpy(r->microbatches->batch.ids, ids + done, (size_t)length * sizeof *ids);
        stage_logits(&r->stage, r->microbatches, all_positions ? length : done + length == count,
                     all_positions ? logits + done * vocab : logits);
    }
}

static moiety_status check_ids(const moiety_model *m, const int32_t *ids, size_t count,
                               moiety_error *err)
{
    for (size_t i = 0; i < count; i++) {
        if (ids[i] < 0 || ids[i] >= moiety_model_vocab_size(m))
            return REFUSE(
                err, "id %d at index %zu is outside the vocabulary of %s; use ids from 0 to %lld",
                ids[i], i, m->name.text, (long long)moiety_model_vocab_size(m) - 1);
    }
    return MOIETY_OK;
}

moiety_status moiety_model_logits(moiety_model *m, const int32_t *ids, size_t count, float *logits,
                                  moiety_error *err)
{
    moiety_status status = model_require_text(m, err);
    if (!status) status = check_ids(m, ids, count, err);
    if (status || count == 0) return status;
    const fenv_t caller_fenv = float_mode_pin();
    runner r;
    status = open_runner_with_cache(m, &r, (int64_t)count, PREFILL_CHUNK, err);
    if (!status) forward_with_cache(&r, 0, ids, (int64_t)count, true, logits);
    runner_free(&r);
    float_mode_restore(&caller_fenv);
    return status;
}

typedef struct {
    moiety_model *model;
    const moiety_sampling *sampling;
    moiety_token_callback emit;
    void *user;
    fenv_t caller_fenv;
    runner runner;
    float *logits;
    candidate *candidates;
    text_encoder *encoder;
    text_decoder *decoder;
    bool stopped; /* The callback has returned false. */
} generation;

/* Passes a token to the callback, in the caller's floating-point environment. If `with_text` is
 * set, the token comes with all decoded text that the callback has not yet received. */
static moiety_status emit_token(generation *g, int32_t id, bool with_text, moiety_error *err)
{
    text_span text = {""};
    const moiety_status status = with_text ? decoder_take_text(g->decoder, &text, err) : MOIETY_OK;
    if (status) return status;
    float_mode_restore(&g->caller_fenv);
    g->stopped = !g->emit(g->user, id, text.bytes, text.size);
    g->caller_fenv = float_mode_pin();
    return MOIETY_OK;
}

static bool is_eos(const model_spec *spec, int32_t id)
{
    for (int i = 0; i < spec->end_count; i++) {
        if (spec->end_ids[i] == id) return true;
    }
    return false;
}

/* Prefills the prompt, and then samples one token at a time. A token whose text depends on the next
 * token stays pending until the next one is known. If generation ends first, the pending token is
 * emitted with the remaining text. */
static moiety_status decode_loop(generation *g, const int32_t *prompt, int64_t length,
                                 moiety_error *err)
{
    const model_spec *spec = &g->model->params.spec;
    moiety_status status = MOIETY_OK;
    int32_t id = 0;
    bool is_pending = false;
    for (int64_t i = 0; !status && !g->stopped && i < g->sampling->max_tokens; i++) {
        if (i == 0)
            forward_with_cache(&g->runner, 0, prompt, length, false, g->logits);
        else
            forward_with_cache(&g->runner, length + i - 1, &id, 1, false, g->logits);
        const int32_t next =
            sample_token(g->sampling, (uint64_t)i, g->logits, spec->vocab, g->candidates);
        if (next < 0)
            return FAIL(err, MOIETY_DIVERGED,
                        "the logits of %s are not finite; its weights hold NaN or huge values",
                        g->model->name.text);
        if (is_eos(spec, next)) break;
        if (is_pending) status = emit_token(g, id, false, err);
        id = next;
        if (!status) status = decoder_add(g->decoder, id, &is_pending, err);
        if (!status && !is_pending && !g->stopped) status = emit_token(g, id, true, err);
    }
    return !status && is_pending && !g->stopped ? emit_token(g, id, true, err) : status;
}

static moiety_status tokenize_prompt(generation *g, const char *prompt, byte_buffer *ids,
                                     moiety_error *err)
{
    const moiety_model *m = g->model;
    moiety_status status = encoder_open(&g->encoder, &m->tokenizer, NO_ID, err);
    if (status) error_prefix(err, "%s", m->name.text);
    if (!status) status = encode_prompt(g->encoder, prompt, ids, err);
    if (status) return status;
    const int32_t *prompt_ids = (const int32_t *)ids->bytes;
    const size_t count = ids->size / sizeof *prompt_ids;
    if (count == 0)
        return REFUSE(err, *prompt ? "the prompt has no tokens after tokenization; give another"
                                   : "the prompt is empty; give at least one character");
    if ((status = check_ids(m, prompt_ids, count, err))) error_prefix(err, "the prompt");
    return status ? status
                  : decoder_open(&g->decoder, encoder_codec(g->encoder), prompt_ids, count, err);
}

moiety_status moiety_model_generate(moiety_model *m, const char *prompt,
                                    const moiety_sampling *sampling, moiety_token_callback emit,
                                    void *user, moiety_error *err)
{
    const size_t vocab = (size_t)moiety_model_vocab_size(m);
    moiety_status status = model_require_text(m, err);
    if (!status) status = sampling_check(sampling, err);
    if (status) return status;

    generation g = {m,
                    sampling,
                    emit,
                    user,
                    float_mode_pin(),
                    .logits = malloc(vocab * sizeof(float)),
                    .candidates = malloc(vocab * sizeof(candidate))};
    byte_buffer ids = {0};
    status = g.logits && g.candidates ? tokenize_prompt(&g, prompt, &ids, err) : FAIL_MEMORY(err);
    const int64_t length = (int64_t)(ids.size / sizeof(int32_t));
    if (!status)
        status = open_runner_with_cache(
            m, &g.runner, length + min_i64(sampling->max_tokens, MAX_POSITIONS), 1, err);
    if (!status) status = decode_loop(&g, (const int32_t *)ids.bytes, length, err);
    runner_free(&g.runner);
    decoder_free(g.decoder);
    encoder_free(g.encoder);
    free(g.logits);
    free(g.candidates);
    buffer_free(&ids);
    float_mode_restore(&g.caller_fenv);
    return status;
}
