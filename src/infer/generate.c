/* Running one sequence through a key-value cache: for its logits, or to continue it. */
#include "base/float_mode.h"
#include "base/integer.h"
#include "infer/model.h"
#include "infer/sample.h"
#include "tokenizer/decoder.h"
#include "tokenizer/encoder.h"

#include <stdlib.h>
#include <string.h>

enum { CHUNK = 256, MAX_POSITIONS = 1 << 24 };

static moiety_status open_cached(moiety_model *m, runner *r, int64_t positions, int64_t logit_rows,
                                 moiety_error *err)
{
    *r = (runner){0};
    if (positions > MAX_POSITIONS)
        return REFUSE(err, "a sequence can have at most %d tokens; ask for fewer", MAX_POSITIONS);
    const int64_t length = min_i64(CHUNK, positions);
    const runner_limits limits = {.sequences = 1,
                                  .length = length,
                                  .cached = positions,
                                  .logit_rows = min_i64(logit_rows, length)};
    return model_open_runner(m, r, limits, "ask for fewer tokens", err);
}

/* Adds ids to the cache from position `past` on. Writes the logits of each, or of the last alone.
 */
static void feed(runner *r, int64_t past, const int32_t *ids, int64_t count, bool each,
                 float *logits)
{
    const int64_t vocab = r->stage.model->params->spec.vocab;
    for (int64_t done = 0; done < count; done += CHUNK) {
        const int64_t length = min_i64(CHUNK, count - done);
        batch_clear(&r->microbatches->batch, past + done);
        batch_add(&r->microbatches->batch, length);
        memcpy(r->microbatches->batch.ids, ids + done, (size_t)length * sizeof *ids);
        stage_logits(&r->stage, r->microbatches, each ? length : done + length == count,
                     each ? logits + done * vocab : logits);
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
    const fenv_t callers = float_mode_pin();
    runner r;
    status = open_cached(m, &r, (int64_t)count, CHUNK, err);
    if (!status) feed(&r, 0, ids, (int64_t)count, true, logits);
    runner_free(&r);
    float_mode_restore(&callers);
    return status;
}

typedef struct {
    moiety_model *model;
    const moiety_sampling *sampling;
    moiety_token_callback emit;
    void *user;
    fenv_t callers;
    runner runner;
    float *logits;
    candidate *candidates;
    text_encoder *encoder;
    text_decoder *decoder;
    bool stopped; /* by the callback */
} generation;

/* With all the text that has not been handed over, or with none. */
static moiety_status emit_token(generation *g, int32_t id, bool with_text, moiety_error *err)
{
    text_span text = {""};
    const moiety_status status = with_text ? decoder_take(g->decoder, &text, err) : MOIETY_OK;
    if (status) return status;
    float_mode_restore(&g->callers);
    g->stopped = !g->emit(g->user, id, text.bytes, text.size);
    g->callers = float_mode_pin();
    return MOIETY_OK;
}

static bool is_end(const model_spec *spec, int32_t id)
{
    for (int i = 0; i < spec->end_count; i++) {
        if (spec->end_ids[i] == id) return true;
    }
    return false;
}

/* A token whose text depends on the next is held back until that is known. If there is none, it
 * brings what is left of the text. */
static moiety_status continue_from(generation *g, const int32_t *prompt, int64_t length,
                                   moiety_error *err)
{
    const model_spec *spec = &g->model->params.spec;
    moiety_status status = MOIETY_OK;
    int32_t id = 0;
    bool held = false;
    for (int64_t i = 0; !status && !g->stopped && i < g->sampling->max_tokens; i++) {
        if (i == 0)
            feed(&g->runner, 0, prompt, length, false, g->logits);
        else
            feed(&g->runner, length + i - 1, &id, 1, false, g->logits);
        const int32_t next =
            sample_token(g->sampling, (uint64_t)i, g->logits, spec->vocab, g->candidates);
        if (next < 0)
            return FAIL(err, MOIETY_DIVERGED,
                        "the logits of %s are not finite; its weights hold NaN or huge values",
                        g->model->name.text);
        if (is_end(spec, next)) break;
        if (held) status = emit_token(g, id, false, err);
        id = next;
        if (!status) status = decoder_add(g->decoder, id, &held, err);
        if (!status && !held && !g->stopped) status = emit_token(g, id, true, err);
    }
    return !status && held && !g->stopped ? emit_token(g, id, true, err) : status;
}

static moiety_status open_text(generation *g, const char *prompt, byte_buffer *ids,
                               moiety_error *err)
{
    const moiety_model *m = g->model;
    moiety_status status = encoder_open(&g->encoder, &m->tokenizer, NO_ID, err);
    if (status) error_prefix(err, "%s", m->name.text);
    if (!status) status = encode_prompt(g->encoder, prompt, ids, err);
    if (status) return status;
    const int32_t *first = (const int32_t *)ids->bytes;
    const size_t count = ids->size / sizeof *first;
    if (count == 0)
        return REFUSE(err, *prompt ? "the tokenizer leaves nothing of the prompt; give another"
                                   : "the prompt is empty; give at least one character");
    if ((status = check_ids(m, first, count, err))) error_prefix(err, "the prompt");
    return status ? status
                  : decoder_open(&g->decoder, encoder_codec(g->encoder), first, count, err);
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
    status = g.logits && g.candidates ? open_text(&g, prompt, &ids, err) : FAIL_MEMORY(err);
    const int64_t length = (int64_t)(ids.size / sizeof(int32_t));
    if (!status)
        status = open_cached(m, &g.runner, length + min_i64(sampling->max_tokens, MAX_POSITIONS), 1,
                             err);
    if (!status) status = continue_from(&g, (const int32_t *)ids.bytes, length, err);
    runner_free(&g.runner);
    decoder_free(g.decoder);
    encoder_free(g.encoder);
    free(g.logits);
    free(g.candidates);
    buffer_free(&ids);
    float_mode_restore(&g.callers);
    return status;
}
