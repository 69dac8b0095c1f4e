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
    int64_t lasting_prefix;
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

/* Interrupts every seventh step after its first block. */
typedef struct {
    zero_hooks hooks;
    cancellation *cancel;
    int64_t steps;
} interrupter;

static void before_module(zero_hooks *hooks, module_use use)
{
    interrupter *self = (interrupter *)hooks;
    if (use.module.kind == MODULE_BLOCK && use.module.layer == 0 && ++self->steps % 7 == 0)
        self->cancel->requested = true;
}

static void do_nothing(zero_hooks *hooks)
{
    (void)hooks;
}

static void take_step(batch_decoder *d)
{
    cancellation *cancel = &d->runner->cancel;
    if (batch_decoder_step(d, NULL) && !cancel->agreed) abort();
    if (cancel->agreed) cancel->requested = cancel->agreed = false;
}

static void decode(batch_decoder *d, decoded_sequence *all, int64_t count)
{
    for (int64_t next = 0; next < count || d->active_count;) {
        for (; next < count; next++) {
            const decode_request request = {all[next].ids,
                                            all[next].length,
                                            {.max_tokens = MOST_NEW - next % 4 * 2, 1},
                                            sampling_key(1, next),
                                            next,
                                            .lasting_prefix = all[next].lasting_prefix};
            if (!batch_decoder_has_room(d, &request)) break;
            if (batch_decoder_add(d, &request, NULL)) abort();
        }
        take_step(d);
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

/* The turns of a chat, each of which starts with some of the last turn's tokens. */
static void check_turns(trial *t, batch_decoder *d, runner *whole, int64_t vocab)
{
    static const struct {
        const char *label;
        int64_t shared, length, lasting_prefix, cached_tokens;
    } turns[] = {
        {"a first prompt", 0, 50, 37, 0},
        {"a prompt that rewrites the last one's end", 45, 60, 0, 37},
        {"a prompt that continues the answer", 60 + MOST_NEW, 80, 0, 60 + MOST_NEW - 1},
        {"a prompt that parts before the snapshot", 20, 40, 0, 0},
        {"a prompt that parts at the same place", 20, 30, 0, 20},
    };
    const int32_t *last = indices(t, POSITIONS, vocab);
    for (size_t i = 0; i < COUNT_OF(turns); i++) {
        decoded_sequence s = {indices(t, POSITIONS, vocab), turns[i].length,
                              .logits = blank(t, MOST_NEW, vocab),
                              .lasting_prefix = turns[i].lasting_prefix};
        memcpy(s.ids, last, (size_t)turns[i].shared * sizeof *last);
        s.ids[turns[i].shared] = (int32_t)((last[turns[i].shared] + 1) % vocab);
        decode(d, &s, 1);
        check_against_one_pass(t, whole, &s);
        expect(t, turns[i].label, s.cached_tokens == turns[i].cached_tokens);
        last = s.ids;
    }
}

typedef struct {
    const char *label;
    int64_t slots, cache_rows, step_tokens, window;
    bool is_recurrent, is_interrupted, latent;
} decoding_case;

static void check_case(trial *t, const decoding_case *c)
{
    const mixer_spec latent = {MIXER_LATENT, .latent = {3, 9, 13, 5, 7, {1e4, 6}, true, 0.3F}};
    model_spec spec = small_mixtral();
    spec.init_stddev = 0.2;
    spec.mixers[LAYER_FULL].attention.window = c->window;
    if (c->latent) spec.mixers[LAYER_FULL] = latent;
    spec.mixers[LAYER_LINEAR] = (mixer_spec){MIXER_DELTA_NET, .delta_net = {1, 2, 7, 5, 4}};
    spec.layer_types[0] = c->is_recurrent ? LAYER_LINEAR : LAYER_FULL;
    runner_limits limits = batch_decoder_limits(c->slots, POSITIONS, c->cache_rows);
    limits.length = c->step_tokens / c->slots;
    limits.mode = t->mode;
    small_trainer decoding, whole;
    small_trainer_open(&decoding, t, &spec, limits);
    small_trainer_open(
        &whole, t, &spec,
        (runner_limits){
            .sequences = 1, .length = POSITIONS, .logit_rows = MOST_NEW, .mode = t->mode});
    interrupter interrupts = {{before_module, do_nothing, do_nothing, do_nothing},
                              &decoding.runner.cancel};
    if (c->is_interrupted) decoding.runner.stage.zero = &interrupts.hooks;

    decoded_sequence all[REQUESTS];
    batch_decoder d;
    make_prompts(t, all, spec.vocab);
    if (batch_decoder_init(&d, &decoding.runner, NULL)) abort();
    decode(&d, all, REQUESTS);
    for (int s = 0; s < REQUESTS; s++) {
        expect(t, "the number of tokens is wrong", all[s].generated == MOST_NEW - s % 4 * 2);
        check_against_one_pass(t, &whole.runner, &all[s]);
    }
    if (c->is_recurrent && c->slots == 1)
        check_turns(t, &d, &whole.runner, spec.vocab);
    else /* A snapshot lies before the last token of the prompt that has only the shared ones. */
        expect(t, "a shared prefix is computed again",
               all[1].cached_tokens >= SHARED - c->is_recurrent);
    batch_decoder_free(&d);
    small_trainer_close(&decoding);
    small_trainer_close(&whole);
}

void test_decoding(trial *t)
{
    enum { ALL_ROWS = REQUESTS * POSITIONS };
    static const decoding_case cases[] = {
        {"one sequence at a time", 1, POSITIONS, 40},
        {"all sequences at once", REQUESTS, ALL_ROWS, 512},
        {"a cache that makes sequences wait, and a window", 5, 150, 15, 11},
        {"latent attention", 5, 200, 40, .latent = true},
        {"a recurrent layer, one sequence at a time", 1, POSITIONS, 40, 0, true},
        {"a recurrent layer, all at once, with interruptions", REQUESTS, ALL_ROWS, 512, 0, true,
         true},
        {"a recurrent layer, and a cache that makes sequences wait", 5, 150, 15, 0, true},
    };
    if (t->mode.gpu) return; /* There a GEMM's result depends on its number of rows. */
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        start_case(t, cases[i].label);
        check_case(t, &cases[i]);
    }
}
