/* Running one sequence through a key-value cache: for its logits, or to continue it. */
#include "base/integer.h"
#include "base/pinned_math.h"
#include "infer/model.h"
#include "model/sample.h"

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
    const int64_t vocab = r->stack.net->catalog.spec.vocab;
    for (int64_t done = 0; done < count; done += CHUNK) {
        const int64_t length = min_i64(CHUNK, count - done);
        batch_clear(&r->passes->batch, past + done);
        batch_add(&r->passes->batch, length);
        memcpy(r->passes->batch.ids, ids + done, (size_t)length * sizeof *ids);
        stack_logits(&r->stack, r->passes, each ? length : done + length == count,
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
    moiety_status status = check_ids(m, ids, count, err);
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
} generation;

/* An id past the bytes has no text of its own, and shows as U+FFFD. */
static bool emit_token(generation *g, int32_t id)
{
    const char byte = (char)id;
    float_mode_restore(&g->callers);
    const bool more =
        id < BYTE_IDS ? g->emit(g->user, id, &byte, 1) : g->emit(g->user, id, "\xef\xbf\xbd", 3);
    g->callers = float_mode_pin();
    return more;
}

static bool is_end(const model_spec *spec, int32_t id)
{
    for (int i = 0; i < spec->end_count; i++) {
        if (spec->end_ids[i] == id) return true;
    }
    return false;
}

static moiety_status continue_from(generation *g, const int32_t *prompt, int64_t length,
                                   moiety_error *err)
{
    const model_spec *spec = &g->model->net.catalog.spec;
    int32_t id = 0;
    for (int64_t i = 0; i < g->sampling->max_tokens; i++) {
        if (i == 0)
            feed(&g->runner, 0, prompt, length, false, g->logits);
        else
            feed(&g->runner, length + i - 1, &id, 1, false, g->logits);
        id = sample_token(g->sampling, (uint64_t)i, g->logits, spec->vocab, g->candidates);
        if (id < 0)
            return FAIL(err, MOIETY_DIVERGED,
                        "the logits of %s are not finite; its weights hold NaN or huge values",
                        g->model->name.text);
        if (is_end(spec, id) || !emit_token(g, id)) break;
    }
    return MOIETY_OK;
}

moiety_status moiety_model_generate(moiety_model *m, const char *prompt,
                                    const moiety_sampling *sampling, moiety_token_callback emit,
                                    void *user, moiety_error *err)
{
    const size_t length = strlen(prompt), vocab = (size_t)moiety_model_vocab_size(m);
    if (m->tokenizer.kind == TOKENIZER_OTHER)
        return REFUSE(err,
                      "%s has a tokenizer other than `bytes`, which this version cannot apply; "
                      "generate with transformers",
                      m->name.text);
    if (length == 0) return REFUSE(err, "the prompt is empty; give at least one character");
    moiety_status status = sampling_check(sampling, err);
    if (status) return status;

    generation g = {m,
                    sampling,
                    emit,
                    user,
                    float_mode_pin(),
                    .logits = malloc(vocab * sizeof(float)),
                    .candidates = malloc(vocab * sizeof(candidate))};
    int32_t *ids = malloc(length * sizeof *ids);
    if (!ids || !g.logits || !g.candidates) status = FAIL_MEMORY(err);
    for (size_t i = 0; !status && i < length; i++) ids[i] = (unsigned char)prompt[i];
    if (!status && (status = check_ids(m, ids, length, err))) error_prefix(err, "the prompt");
    if (!status)
        status = open_cached(
            m, &g.runner, (int64_t)length + min_i64(sampling->max_tokens, MAX_POSITIONS), 1, err);
    if (!status) status = continue_from(&g, ids, (int64_t)length, err);
    runner_free(&g.runner);
    free(g.logits);
    free(g.candidates);
    free(ids);
    float_mode_restore(&g.callers);
    return status;
}
