/* The batched decoder gives each token the logits that a training pass over its whole sequence
 * gives, whatever shares its batch and wherever it lies in the KV cache. */
#include "infer/batch_decoder.h"
#include "small_trainer.h"

#include <stdlib.h>

enum { REQUESTS = 11, LONGEST = 90, SHARED = 20, MOST_NEW = 9, POSITIONS = LONGEST + MOST_NEW };

typedef struct {
    int32_t *ids; /* the prompt, and then the generated tokens */
    int64_t length, generated, cached_tokens;
    tensor logits; /* of the generated tokens */
} decoded_sequence;

/* Two of every three prompts start with the same tokens, and two prompts are equal. */
static void make_prompts(trial *t, decoded_sequence *all, int64_t vocab)
{
    static const int64_t lengths[REQUESTS] = {30, 25, 1, 25, LONGEST, 64, 21, 20, 2, 65, 7};
    const int32_t *common = indices(t, SHARED, vocab);
    for (int i = 0; i < REQUESTS; i++) {
        all[i] = (decoded_sequence){indices(t, POSITIONS, vocab), lengths[i],
                                    .logits = blank(t, MOST_NEW, vocab)};
        if (i % 3 != 2) memcpy(all[i].ids, common, SHARED * sizeof *common);
    }
    memcpy(all[3].ids, all[1].ids, POSITIONS * sizeof *common);
}

static void decode(batch_decoder *d, decoded_sequence *all)
{
    for (int64_t next = 0; next < REQUESTS || d->active_count;) {
        for (; next < REQUESTS; next++) {
            const decode_request request = {all[next].ids,
                                            all[next].length,
                                            {.max_tokens = MOST_NEW - next % 4 * 2, 1},
                                            sampling_key(1, next),
                                            next};
            if (!batch_decoder_has_room(d, &request)) break;
            if (batch_decoder_add(d, &request, NULL)) abort();
        }
        if (batch_decoder_step(d, NULL)) abort();
        for (const decoded_token *token = d->tokens; token < d->tokens + d->token_count; token++) {
            decoded_sequence *s = &all[token->tag];
            memcpy(tensor_row(s->logits, s->generated), token->logits,
                   (size_t)s->logits.cols * sizeof(float));
            s->ids[s->length + s->generated++] = token->id;
            s->cached_tokens = token->cached_tokens;
        }
    }
}

static void check_against_one_pass(trial *t, runner *r, const decoded_sequence *s)
{
    batch *b = &r->microbatches->batch;
    const int64_t length = s->length + s->generated - 1, vocab = s->logits.cols;
    const tensor want =
        tensor_at(room(t, s->generated * vocab, sizeof(float)), s->generated, vocab);
    batch_clear(b);
    memcpy(batch_add(b, length), s->ids, (size_t)length * sizeof *s->ids);
    for (int64_t row = s->length - 1; row < length; row++) batch_add_target(b, row, 0);
    stage_logits(&r->stage, r->microbatches, want.data);
    expect_same_bits(t, "the logits differ", tensor_rows(s->logits, 0, s->generated), want);
}

void test_decoding(trial *t)
{
    static const struct {
        const char *label;
        int64_t slots, cache_rows, step_tokens, window;
        bool latent;
    } cases[] = {
        {"one sequence at a time", 1, POSITIONS, 40},
        {"all sequences at once", REQUESTS, (int64_t)REQUESTS * POSITIONS, 512},
        {"a cache that makes sequences wait, and a window", 5, 150, 15, 11},
        {"latent attention", 5, 200, 40, .latent = true},
    };
    const mixer_spec latent = {MIXER_LATENT, .latent = {3, 9, 13, 5, 7, {1e4, 6}, true, 0.3F}};
    if (t->mode.gpu) return; /* There a GEMM's result depends on its number of rows. */
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        start_case(t, cases[i].label);
        model_spec spec = small_mixtral();
        spec.init_stddev = 0.2;
        spec.mixers[LAYER_FULL].attention.window = cases[i].window;
        if (cases[i].latent) spec.mixers[LAYER_FULL] = latent;
        runner_limits limits = batch_decoder_limits(cases[i].slots, POSITIONS, cases[i].cache_rows);
        limits.length = cases[i].step_tokens / cases[i].slots;
        limits.mode = t->mode;
        small_trainer decoding, whole;
        small_trainer_open(&decoding, t, &spec, limits);
        small_trainer_open(
            &whole, t, &spec,
            (runner_limits){
                .sequences = 1, .length = POSITIONS, .logit_rows = MOST_NEW, .mode = t->mode});
        decoded_sequence all[REQUESTS];
        batch_decoder d;
        make_prompts(t, all, spec.vocab);
        if (batch_decoder_init(&d, &decoding.runner, NULL)) abort();
        decode(&d, all);
        for (int s = 0; s < REQUESTS; s++) {
            expect(t, "the number of tokens is wrong", all[s].generated == MOST_NEW - s % 4 * 2);
            check_against_one_pass(t, &whole.runner, &all[s]);
        }
        expect(t, "a shared prefix is computed again", all[1].cached_tokens >= SHARED);
        batch_decoder_free(&d);
        small_trainer_close(&decoding);
        small_trainer_close(&whole);
    }
}
