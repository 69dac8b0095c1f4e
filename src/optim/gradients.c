/* The overflow check, the reduction and the norm of a step's gradient. */
#include "optim/gradients.h"

#include <math.h>
#include <stdlib.h>

/* After division by 2^72, any block of finite fp32 gradients has a finite sum of squares. */
enum { NOT_FINITE = -1, FP32_SHIFT = 72 };

moiety_status gradient_check_init(gradient_check *g, zero_state *z, moiety_error *err)
{
    *g = (gradient_check){z, calloc((size_t)z->plan->params->count, sizeof(grad_bound))};
    if (!g->host_bounds) return FAIL_MEMORY(err);
    return device_buffer_allocate(&g->squares, z->grads.dev, sizeof(exact_sum), err);
}

void gradient_check_free(gradient_check *g)
{
    free(g->host_bounds);
    device_buffer_free(&g->squares);
    *g = (gradient_check){0};
}

static void clear_buffer(const device_buffer *buffer)
{
    buffer->dev->memory->clear(buffer->dev, buffer->memory, buffer->bytes);
}

void gradients_reset_shifts(gradient_check *g)
{
    const zero_state *z = g->zero;
    for (int64_t i = 0; g->shifted && i < z->plan->params->count; i++)
        z->model->weights[i].grad.shift = 0;
    g->shifted = false;
}

void gradients_discard(gradient_check *g)
{
    clear_buffer(&g->zero->grads);
    clear_buffer(&g->zero->bounds);
    gradients_reset_shifts(g);
}

/* ---- The overflow check ---- */

/* Returns the smallest shift with which a tensor's int64 gradient stays in range, or NOT_FINITE. */
static int32_t shift_for(const grad_bound *bound)
{
    for (int level = 0; level < BOUND_LEVELS; level++) {
        const int64_t total = bound->totals[level];
        if (total >= BOUND_LIMIT) continue;
        if (level == 0 || total == 0) return 0;
        const int bits = 64 - __builtin_clzll((uint64_t)total);
        return bits + level * BOUND_LEVEL_BITS - BOUND_LIMIT_BITS;
    }
    return NOT_FINITE;
}

/* All-reduces `host_bounds`, and returns the first tensor whose gradient is not finite, or -1. */
static int64_t first_not_finite(const gradient_check *g)
{
    const zero_state *z = g->zero;
    comm_sum(z->plan->mesh.world, g->host_bounds, g->zero->bounds.bytes,
             "the all-reduce of the gradients' bounds");
    for (int64_t i = 0; i < z->plan->params->count; i++) {
        if (shift_for(&g->host_bounds[i]) == NOT_FINITE) return i;
    }
    return -1;
}

/* Checks that no int64 gradient has overflowed, and resets the bounds. */
static gradient_result check_overflow(gradient_check *g)
{
    const zero_state *z = g->zero;
    const device_buffer *bounds = &g->zero->bounds;
    bounds->dev->memory->download(bounds->dev, g->host_bounds, bounds->memory, bounds->bytes);
    clear_buffer(bounds);
    gradient_result result = {GRADIENT_READY, NAN, first_not_finite(g)};
    if (result.tensor >= 0) result.state = GRADIENT_NOT_FINITE;
    for (int64_t i = 0; result.tensor < 0 && i < z->plan->params->count; i++) {
        const int32_t needed = shift_for(&g->host_bounds[i]);
        if (needed <= z->model->weights[i].grad.shift) continue;
        z->model->weights[i].grad.shift = needed;
        g->shifted = true;
        result.state = GRADIENT_OVERFLOWED;
    }
    if (result.state == GRADIENT_OVERFLOWED) clear_buffer(&g->zero->grads);
    return result;
}

/* ---- The norm ---- */

/* Returns the sum of the squares that were added since the last call. */
static exact_sum collect_squares(const gradient_check *g)
{
    exact_sum squares;
    device *dev = g->squares.dev;
    dev->memory->download(dev, &squares, g->squares.memory, sizeof squares);
    clear_buffer(&g->squares);
    return squares;
}

/* Each element counts once, on the rank that owns it. */
static void add_squares(const gradient_check *g, const bucket *b, range owned)
{
    device *dev = g->squares.dev;
    if (b->is_local && b->trainable && !bucket_is_tied_replica(b) && owned.count)
        dev->ops->sum_squares(dev, g->squares.memory, zero_grads(g->zero, b, owned.begin),
                              owned.count);
}

static void add_tensor_squares(const gradient_check *g, int64_t index)
{
    const shard_plan *p = g->zero->plan;
    const range part = shard_plan_elements(p, index, OWNED);
    add_squares(g, bucket_of(p, index),
                (range){p->locations[index].offset + part.begin, part.count});
}

static double all_reduce_squares(const gradient_check *g)
{
    exact_sum squares = collect_squares(g);
    comm_sum(g->zero->plan->mesh.world, &squares, sizeof squares,
             "the all-reduce of the gradient's norm");
    return exact_sum_value(&squares);
}

/* Returns the squared norm. It sums the tensors of each shift separately, smallest shift first. */
static double shifted_squares(const gradient_check *g)
{
    const zero_state *z = g->zero;
    double total = 0;
    for (int32_t shift = 0, next; shift != INT32_MAX; shift = next) {
        next = INT32_MAX;
        for (int64_t i = 0; i < z->plan->params->count; i++) {
            const int32_t own = z->model->weights[i].grad.shift;
            if (own == shift) add_tensor_squares(g, i);
            if (own > shift && own < next) next = own;
        }
        total += ldexp(all_reduce_squares(g), 2 * shift);
    }
    return total;
}

static double gradient_norm(const gradient_check *g)
{
    if (g->shifted) return sqrt(shifted_squares(g));
    const shard_plan *p = g->zero->plan;
    for (const bucket *b = p->buckets; b < p->buckets + p->bucket_count; b++)
        add_squares(g, b, b->elements[OWNED]);
    return sqrt(all_reduce_squares(g));
}

/* Handles fp32 gradients whose squares overflow, although the gradients may be finite. */
static gradient_result scale_down_fp32_grads(gradient_check *g)
{
    const zero_state *z = g->zero;
    const tensor grads = tensor_at(z->grads.memory, 1, (int64_t)(z->grads.bytes / sizeof(float)));
    if (grads.cols)
        z->grads.dev->ops->scale(z->grads.dev, grads, grads, shift_factor(FP32_SHIFT), NO_TENSOR);
    g->shifted = true;
    for (int64_t i = 0; i < z->plan->params->count; i++) {
        z->model->weights[i].grad.shift = FP32_SHIFT;
        add_tensor_squares(g, i);
        const int64_t total = collect_squares(g).not_finite ? BOUND_LIMIT : 0;
        for (int level = 0; level < BOUND_LEVELS; level++) g->host_bounds[i].totals[level] = total;
    }
    const int64_t first = first_not_finite(g);
    if (first >= 0) return (gradient_result){GRADIENT_NOT_FINITE, NAN, first};
    return (gradient_result){GRADIENT_READY, gradient_norm(g), -1};
}

gradient_result gradients_finish(gradient_check *g)
{
    zero_state *z = g->zero;
    if (z->plan->mesh.world) profile_section(z->grads.dev, SECTION_ZERO);
    zero_reduce_grads(z);
    gradient_result result =
        z->fp32_grads ? (gradient_result){GRADIENT_READY, NAN, -1} : check_overflow(g);
    if (result.state != GRADIENT_READY) return result;
    profile_section(z->grads.dev, SECTION_GRADIENT_NORM);
    result.norm = gradient_norm(g);
    return z->fp32_grads && isnan(result.norm) ? scale_down_fp32_grads(g) : result;
}
