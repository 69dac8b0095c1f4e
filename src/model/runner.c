/* A stack with the memory to run it. */
#include "model/runner.h"

#include <stdlib.h>

static void take_tables(runner *r)
{
    const model_spec *spec = &r->stack.net->param_table.spec;
    const int64_t positions = r->limits.cached ? r->limits.cached : r->limits.length;
    r->stack.angles =
        alloc_tensor(&r->tables, positions, range_end(angle_cols(spec, spec->layers - 1)));
    if (spec->encoders.at->positions.kind == POSITIONS_SINE)
        r->stack.sines = alloc_tensor(&r->tables, positions, spec->width);
    if (r->limits.cached)
        r->stack.caches = alloc_tensor(&r->tables, spec->layers * positions,
                                       attention_cache_cols(&spec->attention));
}

static void fill_tables(const stack *s, device *dev)
{
    const model_spec *spec = &s->net->param_table.spec;
    if (s->sines.rows) sine_fill(dev, s->sines);
    if (!is_classifier(spec)) rope_fill(dev, s->angles, &spec->rope);
    for (int64_t i = 0, layer = 0; i < spec->encoders.count;
         layer += spec->encoders.at[i++].layers) {
        const range cols = angle_cols(spec, layer);
        const rope_spec rope = plain_rope(cols.count);
        rope_fill(dev, tensor_cols(s->angles, cols.begin, cols.count), &rope);
    }
}

static void take_ends(runner *r, pass *p)
{
    const int64_t tokens = r->limits.sequences * r->limits.length;
    const int64_t width = stream_cols(&r->stack.net->param_table.spec);
    p->cx.work = &r->work;
    p->cx.mode = r->limits.mode;
    p->x = alloc_tensor(&p->keep, tokens, width);
    if (r->limits.trains) p->d = alloc_tensor(&p->keep, tokens, width);
    p->keep_floor = p->keep.used;
}

/* Every pass needs what the first does. */
static size_t rehearse(runner *r, bool worst)
{
    pass *p = r->passes;
    p->cx.plans_for_worst = worst;
    p->batch.sequences = r->limits.sequences;
    p->batch.tokens = p->x.rows;
    p->batch.scored =
        is_classifier(&r->stack.net->param_table.spec) ? p->batch.sequences : p->x.rows;
    const objective goal = {.step_tokens = p->batch.tokens};
    loss_totals unused = {0};
    if (r->limits.trains) {
        stack_forward(&r->stack, p, &goal, &unused);
        stack_backward(&r->stack, p, &goal, &unused);
    }
    if (r->limits.logit_rows)
        stack_logits(&r->stack, p, r->limits.logit_rows, NULL);
    else
        stack_measure(&r->stack, p, &unused);
    return r->tables.peak + r->work.peak + r->replay.peak +
           (size_t)r->limits.in_flight * p->keep.peak;
}

static moiety_status check_rows(const local_model *net, runner_limits limits, moiety_error *err)
{
    const moe_spec *moe = &net->param_table.spec.moe;
    const int64_t for_a_token = max_i64(
        max_i64(moe->top_k, 1), most_rows_away(&net->shard_plan.mesh, moe->experts, moe->top_k, 1));
    if ((double)limits.sequences * (double)limits.length * (double)for_a_token <= INT32_MAX)
        return MOIETY_OK;
    return REFUSE(err,
                  "%lld sequences of %lld tokens, each making up to %lld rows for the experts, are "
                  "more than the 2^31 rows that one micro-batch can have; use fewer or shorter "
                  "sequences",
                  (long long)limits.sequences, (long long)limits.length, (long long)for_a_token);
}

static moiety_status open_pass(runner *r, pass *p, moiety_error *err)
{
    return pass_init(p, r->stack.net, r->limits.sequences, r->limits.sequences * r->limits.length,
                     err);
}

moiety_status runner_plan(runner *r, const local_model *net, runner_limits limits,
                          moiety_error *err)
{
    limits.in_flight = max_i64(limits.in_flight, 1);
    *r = (runner){limits,
                  {.net = net,
                   .cancel = &r->cancel,
                   .replay = limits.recompute ? &r->replay : NULL,
                   .training = limits.training,
                   .key = random_key_for(limits.seed, "blocks")},
                  calloc((size_t)limits.in_flight, sizeof *r->passes)};
    moiety_status status = r->passes ? check_rows(net, limits, err) : FAIL_MEMORY(err);
    if (!status) status = open_pass(r, r->passes, err);
    if (status) return status;
    take_tables(r);
    take_ends(r, r->passes);
    r->even_bytes = rehearse(r, false);
    r->worst_bytes = rehearse(r, true);
    return MOIETY_OK;
}

static arena carve(arena *whole, size_t bytes)
{
    return (arena){arena_alloc(whole, bytes), bytes, 0, bytes};
}

moiety_status runner_allocate(runner *r, device *dev, moiety_error *err)
{
    const model_spec *spec = &r->stack.net->param_table.spec;
    r->stack.loads = calloc((size_t)(spec->layers * spec->moe.experts) + 1, sizeof(int64_t));
    if (!r->stack.loads) return FAIL_MEMORY(err);
    moiety_status status = device_buffer_allocate(&r->memory, dev, r->worst_bytes, err);
    for (int64_t i = 1; !status && i < r->limits.in_flight; i++)
        status = open_pass(r, &r->passes[i], err);
    if (status) return status;

    arena whole = {r->memory.memory, r->memory.bytes};
    r->tables = carve(&whole, r->tables.peak);
    r->work = carve(&whole, r->work.peak);
    r->replay = carve(&whole, r->replay.peak);
    for (pass *p = r->passes; p < r->passes + r->limits.in_flight; p++) {
        p->keep = carve(&whole, r->passes->keep.peak);
        p->cx.dev = dev;
        take_ends(r, p);
    }
    take_tables(r);
    fill_tables(&r->stack, dev);
    return MOIETY_OK;
}

void runner_free(runner *r)
{
    for (int64_t i = 0; r->passes && i < r->limits.in_flight; i++) pass_free(&r->passes[i]);
    free(r->passes);
    free(r->stack.loads);
    device_buffer_free(&r->memory);
    cancellation_free(&r->cancel);
    *r = (runner){0};
}
