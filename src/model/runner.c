/* A stack with the memory to run it. */
#include "model/runner.h"

#include "base/integer.h"
#include "layers/rotary.h"

/* The tables lie at the bottom of `keep`, below all that passes take. */
static void take_tables(runner *r)
{
    const model_spec *spec = &r->stack.net->catalog.spec;
    const int64_t positions = r->limits.cached ? r->limits.cached : r->limits.length;
    r->stack.angles = take_tensor(&r->keep, positions, spec->attention.head_dim);
    if (r->limits.cached)
        r->stack.caches =
            take_tensor(&r->keep, spec->layers * positions, attention_cache_cols(&spec->attention));
}

moiety_status runner_plan(runner *r, const network *net, runner_limits limits, moiety_error *err)
{
    *r = (runner){.limits = limits, .stack.net = net, .cx = {NULL, &r->keep, &r->work}};
    const model_spec *spec = &net->catalog.spec;
    const double rows = (double)limits.sequences * (double)limits.length * (double)spec->moe.top_k;
    if (rows > INT32_MAX)
        return REFUSE(err,
                      "%lld sequences of %lld tokens, each sent to %lld experts, are more than the "
                      "2^31 rows that one "
                      "micro-batch can have; use fewer or shorter sequences",
                      (long long)limits.sequences, (long long)limits.length,
                      (long long)spec->moe.top_k);
    const int64_t tokens = limits.sequences * limits.length;
    const moiety_status status = pass_init(&r->pass, spec, limits.sequences, tokens, err);
    if (status) return status;

    take_tables(r);
    r->pass.batch.tokens = tokens;
    loss_totals unused = {0};
    if (limits.trains)
        stack_train(&r->cx, &r->stack, &r->pass, &(objective){.step_tokens = tokens}, &unused);
    if (limits.logit_rows)
        stack_logits(&r->cx, &r->stack, &r->pass, limits.logit_rows, NULL);
    else
        stack_measure(&r->cx, &r->stack, &r->pass, &unused);
    return MOIETY_OK;
}

size_t runner_bytes(const runner *r)
{
    return r->keep.peak + r->work.peak;
}

moiety_status runner_allocate(runner *r, device *dev, moiety_error *err)
{
    const moiety_status status = device_block_allocate(&r->memory, dev, runner_bytes(r), err);
    if (status) return status;
    r->keep = (arena){r->memory.memory, r->keep.peak, 0, r->keep.peak};
    r->work = (arena){(char *)r->memory.memory + r->keep.peak, r->work.peak, 0, r->work.peak};
    r->cx.dev = dev;
    take_tables(r);
    rotary_fill(dev, r->stack.angles, r->stack.net->catalog.spec.rope_theta);
    return MOIETY_OK;
}

void runner_free(runner *r)
{
    pass_free(&r->pass);
    device_block_free(&r->memory);
}

double runner_mean_loss(runner *r, const sequence_order *order, moiety_progress_callback report,
                        void *user)
{
    loss_totals totals = {0};
    int64_t done = 0;
    for (int64_t first = 0; first < order->count; first += r->limits.sequences) {
        order_fill(order, first, min_i64(r->limits.sequences, order->count - first),
                   &r->pass.batch);
        stack_measure(&r->cx, &r->stack, &r->pass, &totals);
        done += r->pass.batch.tokens;
        if (report) report(user, done, order->stream->length - 1);
    }
    return exact_sum_value(&totals.cross_entropy) / (double)(order->stream->length - 1);
}
