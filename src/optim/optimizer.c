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

moiety_status optimizer_init(optimizer *o, const optimizer_settings *settings, network *net,
                             const store *values, moiety_error *err)
{
    const catalog *c = &net->catalog;
    device *dev = values->block.dev;
    *o = (optimizer){*settings, net, values,
                     .host_bounds = calloc((size_t)c->count, sizeof(sum_bound))};
    moiety_status status = o->host_bounds ? MOIETY_OK : FAIL_MEMORY(err);
    if (!status)
        status = device_block_allocate(&o->sums, dev, (size_t)store_size(c) * sizeof(int64_t), err);
    if (!status)
        status = device_block_allocate(&o->bounds, dev, (size_t)c->count * sizeof(sum_bound), err);
    for (int m = 0; !status && m < optimizer_moment_count(settings); m++)
        status = store_allocate(&o->moments[m], dev, c, err);
    if (status) return status;

    int64_t *sums = o->sums.memory;
    for (int64_t i = 0; i < c->count; sums += padded_size(&c->entries[i++]))
        net->weights[i].grad = (sink){.sums = sums, .bound = (sum_bound *)o->bounds.memory + i};
    return MOIETY_OK;
}

void optimizer_free(optimizer *o)
{
    device_block_free(&o->sums);
    device_block_free(&o->bounds);
    free(o->host_bounds);
    for (int m = 0; m < MAX_MOMENTS; m++) store_free(&o->moments[m]);
    *o = (optimizer){0};
}

/* Also starts the bounds afresh. */
static int64_t first_spoiled(optimizer *o)
{
    device *dev = o->bounds.dev;
    dev->memory->download(dev, o->host_bounds, o->bounds.memory, o->bounds.bytes);
    dev->memory->clear(dev, o->bounds.memory, o->bounds.bytes);
    for (int64_t i = 0; i < o->net->catalog.count; i++) {
        if (o->host_bounds[i].total >= BOUND_LIMIT) return i;
    }
    return -1;
}

static float *moment_of(const optimizer *o, int moment, int64_t index)
{
    return o->moments[moment].slices ? o->moments[moment].slices[index].data : NULL;
}

static void apply(const optimizer *o, double lr, double grad_scale)
{
    const optimizer_settings *s = &o->settings;
    device *dev = o->sums.dev;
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

    for (int64_t i = 0; i < o->net->catalog.count; i++) {
        const double decay = entry_is_gain(&o->net->catalog.entries[i]) ? 0 : s->weight_decay;
        adamw.keep = (float)(1 - lr * decay);
        sgd.weight_decay = (float)decay;
        const slice value = o->values->slices[i];
        const update_range range = {value.data, moment_of(o, 0, i), moment_of(o, 1, i),
                                    o->net->weights[i].grad.sums, value.count};
        if (s->kind == OPTIMIZER_ADAMW)
            dev->ops->adamw(dev, range, &adamw);
        else
            dev->ops->sgd(dev, range, &sgd);
    }
}

update_result optimizer_update(optimizer *o, double lr)
{
    device *dev = o->sums.dev;
    const int64_t spoiled = first_spoiled(o);
    if (spoiled >= 0) {
        dev->memory->clear(dev, o->sums.memory, o->sums.bytes);
        return (update_result){NAN, spoiled};
    }
    exact_sum squares = {0};
    dev->ops->sum_squares(dev, &squares, o->sums.memory,
                          (int64_t)(o->sums.bytes / sizeof(int64_t)));
    const double norm = sqrt(exact_sum_value(&squares)), clip = o->settings.clip;
    o->updates++;
    apply(o, lr, clip > 0 ? fmin(1, clip / (norm + 1e-6)) : 1);
    return (update_result){norm, -1};
}
