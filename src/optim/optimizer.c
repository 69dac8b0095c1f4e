/* AdamW and SGD, with clipping, over gradient sums; and the average of the weights. */
#include "optim/optimizer.h"

#include "base/pinned_math.h"

#include <math.h>
#include <stdlib.h>

static bool keeps(const optimizer_settings *settings, state_part part)
{
    if (part == PART_AVERAGE) return settings->ema != 0;
    if (settings->kind == OPTIMIZER_ADAMW) return part == PART_EXP_AVG || part == PART_EXP_AVG_SQ;
    return part == PART_MOMENTUM_BUFFER && settings->momentum != 0;
}

int optimizer_floats(const optimizer_settings *settings)
{
    int count = 0;
    for (state_part part = 0; part < PART_COUNT; part++) count += keeps(settings, part);
    return count;
}

int optimizer_bytes_per_parameter(const optimizer_settings *settings, compute_mode mode)
{
    return (int)sum_size(mode.inexact) + (int)sizeof(float) * (1 + optimizer_floats(settings));
}

moiety_status optimizer_init(optimizer *o, const optimizer_settings *settings, shards *s,
                             moiety_error *err)
{
    *o = (optimizer){*settings, s, calloc((size_t)s->net->catalog.count, sizeof(sum_bound))};
    moiety_status status = o->host_bounds ? MOIETY_OK : FAIL_MEMORY(err);
    if (!status) status = device_block_allocate(&o->squares, s->sums.dev, sizeof(exact_sum), err);
    for (state_part part = 0; !status && part < PART_COUNT; part++) {
        if (keeps(settings, part))
            status = store_allocate(&o->kept[part], s->sums.dev, &s->net->placement,
                                    zero_moments(s->zero), true, err);
    }
    o->kept[PART_AVERAGE].rest = &s->values;
    return status;
}

void optimizer_free(optimizer *o)
{
    free(o->host_bounds);
    device_block_free(&o->squares);
    for (state_part part = 0; part < PART_COUNT; part++) store_free(&o->kept[part]);
    *o = (optimizer){0};
}

const store *optimizer_part(const optimizer *o, state_part part)
{
    if (part == PART_WEIGHTS) return &o->shards->values;
    return keeps(&o->settings, part) ? &o->kept[part] : NULL;
}

void optimizer_start_average(const optimizer *o)
{
    if (keeps(&o->settings, PART_AVERAGE))
        store_copy(&o->kept[PART_AVERAGE], &o->shards->values, OWNED);
}

void optimizer_swap_average(const optimizer *o)
{
    const store *average = &o->kept[PART_AVERAGE];
    store_swap(&o->shards->values, average, average->kept);
    if (average->kept == OWNED) store_spread(&o->shards->values, true);
}

/* Of the squares that were added since the last call. */
static exact_sum take_squares(const optimizer *o)
{
    exact_sum squares;
    device *dev = o->squares.dev;
    dev->memory->download(dev, &squares, o->squares.memory, sizeof squares);
    dev->memory->clear(dev, o->squares.memory, sizeof squares);
    return squares;
}

/* Each element counts once, on the rank that owns it. */
static double gradient_norm(const optimizer *o)
{
    const shards *s = o->shards;
    const placement *p = &s->net->placement;
    device *dev = s->sums.dev;
    for (const bucket *b = p->buckets; b < p->buckets + p->bucket_count; b++) {
        const range owned = b->parts[OWNED];
        if (b->held && b->learns && !bucket_is_twin(b))
            dev->ops->sum_squares(dev, o->squares.memory, shards_sums(s, b, owned.begin),
                                  owned.count);
    }
    exact_sum squares = take_squares(o);
    comm_sum(p->mesh.world, &squares, sizeof squares, "the all-reduce of the gradient's norm");
    return sqrt(exact_sum_value(&squares));
}

/* By all ranks' `host_bounds`; -1 if there is none. */
static int64_t first_past_its_bound(const optimizer *o)
{
    const network *net = o->shards->net;
    comm_sum(net->placement.mesh.world, o->host_bounds, o->shards->bounds.bytes,
             "the all-reduce of the gradients' bounds");
    for (int64_t i = 0; i < net->catalog.count; i++) {
        if (o->host_bounds[i].total >= BOUND_LIMIT) return i;
    }
    return -1;
}

/* Of integer sums. Also starts the bounds afresh. */
static int64_t first_spoiled(const optimizer *o)
{
    const device_block *bounds = &o->shards->bounds;
    bounds->dev->memory->download(bounds->dev, o->host_bounds, bounds->memory, bounds->bytes);
    bounds->dev->memory->clear(bounds->dev, bounds->memory, bounds->bytes);
    return first_past_its_bound(o);
}

/* Of plain sums, which have no bounds, once their norm has turned out not to be finite. */
static int64_t first_not_finite(const optimizer *o)
{
    const shards *s = o->shards;
    const placement *p = &s->net->placement;
    device *dev = s->sums.dev;
    for (int64_t i = 0; i < s->net->catalog.count; i++) {
        const range part = placement_part(p, i, OWNED);
        const bucket *b = bucket_with(p, i);
        if (part.count && b->learns)
            dev->ops->sum_squares(dev, o->squares.memory,
                                  shards_sums(s, b, p->places[i].at + part.begin), part.count);
        o->host_bounds[i] = (sum_bound){take_squares(o).not_finite ? BOUND_LIMIT : 0};
    }
    return max_i64(first_past_its_bound(o), 0);
}

/* What this rank updates of a tensor; NULL for a part that is not kept. */
static float *updated(const optimizer *o, state_part part, int64_t index)
{
    const store *s = optimizer_part(o, part);
    return s ? store_slice(s, index, zero_moments(o->shards->zero)).data : NULL;
}

static update_range range_of(const optimizer *o, int64_t index)
{
    const shards *s = o->shards;
    const placement *p = &s->net->placement;
    const slice value = store_slice(&s->values, index, zero_moments(s->zero));
    if (value.count == 0 || !bucket_with(p, index)->learns) return (update_range){0};
    const bool adam = o->settings.kind == OPTIMIZER_ADAMW;
    return (update_range){value.data, updated(o, adam ? PART_EXP_AVG : PART_MOMENTUM_BUFFER, index),
                          updated(o, PART_EXP_AVG_SQ, index),
                          shards_sums(s, bucket_with(p, index), p->places[index].at + value.begin),
                          value.count};
}

static void apply(const optimizer *o, double lr, double grad_scale)
{
    const optimizer_settings *s = &o->settings;
    const catalog *c = &o->shards->net->catalog;
    device *dev = o->shards->sums.dev;
    const double t = (double)o->updates;
    adamw_rule adamw = {.grad_scale = (float)grad_scale,
                        .beta1 = (float)s->betas[0],
                        .beta2 = (float)s->betas[1],
                        .one_minus_beta1 = (float)(1 - s->betas[0]),
                        .one_minus_beta2 = (float)(1 - s->betas[1]),
                        .step_size = (float)(lr / (1 - pinned_pow(s->betas[0], t))),
                        .second_root = (float)(1 / sqrt(1 - pinned_pow(s->betas[1], t))),
                        .eps = (float)s->eps};
    sgd_rule sgd = {
        .grad_scale = (float)grad_scale, .lr = (float)lr, .momentum = (float)s->momentum};

    for (int64_t i = 0; i < c->count; i++) {
        const update_range elements = range_of(o, i);
        if (elements.count == 0) continue;
        const double decay = kind_of(&c->entries[i]) == KIND_MATRIX ? s->weight_decay : 0;
        adamw.keep = (float)(1 - lr * decay);
        sgd.weight_decay = (float)decay;
        if (s->kind == OPTIMIZER_ADAMW)
            dev->ops->adamw(dev, elements, &adamw);
        else
            dev->ops->sgd(dev, elements, &sgd);
        float *average = updated(o, PART_AVERAGE, i);
        if (average)
            dev->ops->average(dev, average, elements.value, elements.count, (float)(1 - s->ema));
    }
}

static update_result skip(const shards *s, int64_t spoiled)
{
    s->sums.dev->memory->clear(s->sums.dev, s->sums.memory, s->sums.bytes);
    return (update_result){NAN, spoiled};
}

update_result optimizer_update(optimizer *o, double lr)
{
    shards *s = o->shards;
    const int64_t spoiled = s->plain ? -1 : first_spoiled(o);
    if (spoiled >= 0) return skip(s, spoiled);
    if (s->net->placement.mesh.world) spend_on(s->sums.dev, ON_SHARDS);
    shards_reduce(s);
    spend_on(s->sums.dev, ON_GRADIENT_NORM);
    const double norm = gradient_norm(o), clip = o->settings.clip;
    if (isnan(norm)) return skip(s, first_not_finite(o));
    spend_on(s->sums.dev, ON_UPDATE);
    o->updates++;
    apply(o, lr, clip > 0 ? fmin(1, clip / (norm + 1e-6)) : 1);
    shards_publish(s);
    return (update_result){norm, -1};
}
