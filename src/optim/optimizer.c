/* AdamW and SGD, with clipping, over integer gradient sums. */
#include "optim/optimizer.h"

#include "base/pinned_math.h"

#include <math.h>
#include <stdlib.h>

int optimizer_moment_count(const optimizer_settings *settings)
{
    return settings->kind == OPTIMIZER_ADAMW ? 2 : settings->momentum != 0;
}

const char *optimizer_moment_name(const optimizer_settings *settings, int moment)
{
    if (settings->kind == OPTIMIZER_SGD) return "momentum_buffer";
    return moment == 0 ? "exp_avg" : "exp_avg_sq";
}

int optimizer_bytes_per_parameter(const optimizer_settings *settings)
{
    return (int)sizeof(int64_t) + (int)sizeof(float) * (1 + optimizer_moment_count(settings));
}

moiety_status optimizer_init(optimizer *o, const optimizer_settings *settings, shards *s,
                             moiety_error *err)
{
    *o = (optimizer){*settings, s, calloc((size_t)s->net->catalog.count, sizeof(sum_bound))};
    moiety_status status = o->host_bounds ? MOIETY_OK : FAIL_MEMORY(err);
    for (int m = 0; !status && m < optimizer_moment_count(settings); m++)
        status = store_allocate(&o->moments[m], s->sums.dev, &s->net->placement,
                                zero_moments(s->zero), err);
    return status;
}

void optimizer_free(optimizer *o)
{
    free(o->host_bounds);
    for (int m = 0; m < MAX_MOMENTS; m++) store_free(&o->moments[m]);
    *o = (optimizer){0};
}

/* Also starts the bounds afresh. */
static int64_t first_spoiled(optimizer *o)
{
    const network *net = o->shards->net;
    const device_block *bounds = &o->shards->bounds;
    bounds->dev->memory->download(bounds->dev, o->host_bounds, bounds->memory, bounds->bytes);
    bounds->dev->memory->clear(bounds->dev, bounds->memory, bounds->bytes);
    comm_sum(net->placement.mesh.world, o->host_bounds, bounds->bytes,
             "the all-reduce of the gradients' bounds");
    for (int64_t i = 0; i < net->catalog.count; i++) {
        if (o->host_bounds[i].total >= BOUND_LIMIT) return i;
    }
    return -1;
}

/* Each element counts once, on the rank that owns it. */
static double gradient_norm(const shards *s)
{
    const placement *p = &s->net->placement;
    device *dev = s->sums.dev;
    exact_sum squares = {0};
    for (const bucket *b = p->buckets; b < p->buckets + p->bucket_count; b++) {
        const range owned = b->parts[OWNED];
        if (b->held && !bucket_is_twin(b))
            dev->ops->sum_squares(dev, &squares, shards_sums(s, b, owned.begin), owned.count);
    }
    comm_sum(p->mesh.world, &squares, sizeof squares, "the all-reduce of the gradient's norm");
    return sqrt(exact_sum_value(&squares));
}

static update_range range_of(const optimizer *o, int64_t index)
{
    const shards *s = o->shards;
    const placement *p = &s->net->placement;
    const extent part = zero_moments(s->zero);
    const slice value = store_slice(&s->values, index, part);
    if (value.count == 0) return (update_range){0};
    float *moments[MAX_MOMENTS] = {0};
    for (int m = 0; m < optimizer_moment_count(&o->settings); m++)
        moments[m] = store_slice(&o->moments[m], index, part).data;
    return (update_range){value.data, moments[0], moments[1],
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
        const double decay = entry_is_gain(&c->entries[i]) ? 0 : s->weight_decay;
        adamw.keep = (float)(1 - lr * decay);
        sgd.weight_decay = (float)decay;
        if (s->kind == OPTIMIZER_ADAMW)
            dev->ops->adamw(dev, elements, &adamw);
        else
            dev->ops->sgd(dev, elements, &sgd);
    }
}

update_result optimizer_update(optimizer *o, double lr)
{
    shards *s = o->shards;
    const int64_t spoiled = first_spoiled(o);
    if (spoiled >= 0) {
        s->sums.dev->memory->clear(s->sums.dev, s->sums.memory, s->sums.bytes);
        return (update_result){NAN, spoiled};
    }
    shards_reduce(s);
    const double norm = gradient_norm(s), clip = o->settings.clip;
    o->updates++;
    apply(o, lr, clip > 0 ? fmin(1, clip / (norm + 1e-6)) : 1);
    shards_publish(s);
    return (update_result){norm, -1};
}
