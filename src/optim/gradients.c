/* The range, the reduction and the norm of a step's gradient. */
#include "optim/gradients.h"

#include <math.h>
#include <stdlib.h>

/* A block of fp32 sums that are divided by 2^72 has a finite sum of squares. */
enum { NOT_FINITE = -1, PLAIN_SHIFT = 72 };

moiety_status gradient_check_init(gradient_check *g, zero_state *s, moiety_error *err)
{
    *g = (gradient_check){s, calloc((size_t)s->net->param_table.count, sizeof(grad_bound))};
    if (!g->host_bounds) return FAIL_MEMORY(err);
    return device_buffer_allocate(&g->squares, s->sums.dev, sizeof(exact_sum), err);
}

void gradient_check_free(gradient_check *g)
{
    free(g->host_bounds);
    device_buffer_free(&g->squares);
    *g = (gradient_check){0};
}

static void clear_block(const device_buffer *block)
{
    block->dev->memory->clear(block->dev, block->memory, block->bytes);
}

void gradients_reset_shifts(gradient_check *g)
{
    const local_model *net = g->sharded->net;
    for (int64_t i = 0; g->shifted && i < net->param_table.count; i++)
        net->weights[i].grad.shift = 0;
    g->shifted = false;
}

void gradients_discard(gradient_check *g)
{
    clear_block(&g->sharded->sums);
    clear_block(&g->sharded->bounds);
    gradients_reset_shifts(g);
}

/* ---- The range ---- */

/* The least shift with which a tensor's sums stay in range, or NOT_FINITE. */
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

/* By the sum of all ranks' `host_bounds`, which it leaves there; -1 if there is none. */
static int64_t first_not_finite(const gradient_check *g)
{
    const local_model *net = g->sharded->net;
    comm_sum(net->shard_plan.mesh.world, g->host_bounds, g->sharded->bounds.bytes,
             "the all-reduce of the gradients' bounds");
    for (int64_t i = 0; i < net->param_table.count; i++) {
        if (shift_for(&g->host_bounds[i]) == NOT_FINITE) return i;
    }
    return -1;
}

/* Of integer sums. It also starts the bounds afresh. */
static gradient_result check_range(gradient_check *g)
{
    const local_model *net = g->sharded->net;
    const device_buffer *bounds = &g->sharded->bounds;
    bounds->dev->memory->download(bounds->dev, g->host_bounds, bounds->memory, bounds->bytes);
    clear_block(bounds);
    gradient_result result = {GRADIENT_READY, NAN, first_not_finite(g)};
    if (result.tensor >= 0) result.state = GRADIENT_NOT_FINITE;
    for (int64_t i = 0; result.tensor < 0 && i < net->param_table.count; i++) {
        const int32_t needed = shift_for(&g->host_bounds[i]);
        if (needed <= net->weights[i].grad.shift) continue;
        net->weights[i].grad.shift = needed;
        g->shifted = true;
        result.state = GRADIENT_OVERFLOWED;
    }
    if (result.state == GRADIENT_OVERFLOWED) clear_block(&g->sharded->sums);
    return result;
}

/* ---- The norm ---- */

/* Of the squares that were added since the last call. */
static exact_sum take_squares(const gradient_check *g)
{
    exact_sum squares;
    device *dev = g->squares.dev;
    dev->memory->download(dev, &squares, g->squares.memory, sizeof squares);
    clear_block(&g->squares);
    return squares;
}

/* Each element counts once, on the rank that owns it. */
static void add_squares(const gradient_check *g, const bucket *b, range owned)
{
    device *dev = g->squares.dev;
    if (b->held && b->trainable && !bucket_is_tied_replica(b) && owned.count)
        dev->ops->sum_squares(dev, g->squares.memory, zero_grads(g->sharded, b, owned.begin),
                              owned.count);
}

static void add_tensor_squares(const gradient_check *g, int64_t index)
{
    const shard_plan *p = &g->sharded->net->shard_plan;
    const range part = shard_plan_part(p, index, OWNED);
    add_squares(g, bucket_with(p, index), (range){p->places[index].at + part.begin, part.count});
}

static double all_ranks_squares(const gradient_check *g)
{
    exact_sum squares = take_squares(g);
    comm_sum(g->sharded->net->shard_plan.mesh.world, &squares, sizeof squares,
             "the all-reduce of the gradient's norm");
    return exact_sum_value(&squares);
}

/* The tensors of each shift are summed by themselves, from the least shift up. */
static double shifted_squares(const gradient_check *g)
{
    const local_model *net = g->sharded->net;
    double total = 0;
    for (int32_t shift = 0, next; shift != INT32_MAX; shift = next) {
        next = INT32_MAX;
        for (int64_t i = 0; i < net->param_table.count; i++) {
            const int32_t own = net->weights[i].grad.shift;
            if (own == shift) add_tensor_squares(g, i);
            if (own > shift && own < next) next = own;
        }
        total += ldexp(all_ranks_squares(g), 2 * shift);
    }
    return total;
}

static double gradient_norm(const gradient_check *g)
{
    if (g->shifted) return sqrt(shifted_squares(g));
    const shard_plan *p = &g->sharded->net->shard_plan;
    for (const bucket *b = p->buckets; b < p->buckets + p->bucket_count; b++)
        add_squares(g, b, b->parts[OWNED]);
    return sqrt(all_ranks_squares(g));
}

/* For fp32 sums whose squares are not finite, though the sums themselves may be. */
static gradient_result scale_down_plain_sums(gradient_check *g)
{
    const zero_state *s = g->sharded;
    const tensor sums = tensor_at(s->sums.memory, 1, (int64_t)(s->sums.bytes / sizeof(float)));
    if (sums.cols)
        s->sums.dev->ops->scale(s->sums.dev, sums, sums, shift_factor(PLAIN_SHIFT), NO_TENSOR);
    g->shifted = true;
    for (int64_t i = 0; i < s->net->param_table.count; i++) {
        s->net->weights[i].grad.shift = PLAIN_SHIFT;
        add_tensor_squares(g, i);
        const int64_t total = take_squares(g).not_finite ? BOUND_LIMIT : 0;
        for (int level = 0; level < BOUND_LEVELS; level++) g->host_bounds[i].totals[level] = total;
    }
    const int64_t first = first_not_finite(g);
    if (first >= 0) return (gradient_result){GRADIENT_NOT_FINITE, NAN, first};
    return (gradient_result){GRADIENT_READY, gradient_norm(g), -1};
}

gradient_result gradients_finish(gradient_check *g)
{
    zero_state *s = g->sharded;
    gradient_result result = s->fp32 ? (gradient_result){GRADIENT_READY, NAN, -1} : check_range(g);
    if (result.state != GRADIENT_READY) return result;
    if (s->net->shard_plan.mesh.world) profile_section(s->sums.dev, SECTION_ZERO);
    zero_reduce_grads(s);
    profile_section(s->sums.dev, SECTION_GRADIENT_NORM);
    result.norm = gradient_norm(g);
    return s->fp32 && isnan(result.norm) ? scale_down_plain_sums(g) : result;
}
