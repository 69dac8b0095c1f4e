/* The operations outside the forward and backward passes: random initialisation, adding gradients,
 * the gradient norm, the optimizers and the EMA. */
#include "compute/cpu/kernels/kernels.h"
#include "compute/cpu/kernels/row.h"

enum { GRAIN = 16 * SUMS_BLOCK };

typedef struct {
    float *out;
    random_key key;
    int64_t first;
    double deviation;
} normal_job;

static void draw_range(const void *job, int64_t begin, int64_t end, void *scratch)
{
    (void)scratch;
    const normal_job *j = job;
    random_normals(j->key, (uint64_t)(j->first + begin), end - begin, j->deviation, j->out + begin);
}

void ISA(fill_normal)(device *dev, float *out, int64_t count, random_key key, int64_t first,
                      double deviation)
{
    parallel_for(dev, draw_range, &(normal_job){out, key, first, deviation}, count, GRAIN);
}

typedef struct {
    grad_buffer to, from;
} add_job;

static void add_range(const void *job, int64_t begin, int64_t end, void *scratch)
{
    (void)scratch;
    const add_job *j = job;
    void *to = grad_buffer_from(j->to, begin).data;
    const void *from = grad_buffer_from(j->from, begin).data;
    if (j->to.fp32) {
        row_add(to, to, from, end - begin);
        return;
    }
    for (int64_t i = 0; i < end - begin; i++) ((uint64_t *)to)[i] += ((const uint64_t *)from)[i];
}

void ISA(add_grads)(device *dev, grad_buffer to, grad_buffer from, int64_t count)
{
    parallel_for(dev, add_range, &(add_job){to, from}, count, GRAIN);
}

VEC_INLINE vec load_gradient(grad_buffer all, int64_t at, int64_t left)
{
    if (all.fp32) return vec_load_n((const float *)all.data + at, left);
    const int64_t *sums = (const int64_t *)all.data + at;
    if (__builtin_expect(left >= LANES, 1)) return vec_from_fixed(sums);
    int64_t padded[LANES];
    for (int i = 0; i < LANES; i++) padded[i] = i < left ? sums[i] : 0;
    return vec_from_fixed(padded);
}

typedef struct {
    exact_sum *total;
    grad_buffer sums;
} squares_job;

static void square_blocks(const void *job, int64_t begin, int64_t end, void *scratch)
{
    (void)scratch;
    const squares_job *j = job;
    exact_sum mine = {0};
    for (int64_t block = begin; block < end; block += SUMS_BLOCK) {
        const int64_t block_end = min_i64(block + SUMS_BLOCK, end);
        vec sum = vec_zero();
        for (int64_t i = block; i < block_end; i += LANES) {
            const vec g = load_gradient(j->sums, i, block_end - i);
            sum = vec_fma(g, g, sum);
        }
        exact_sum_add(&mine, vec_sum(sum));
    }
    if (mine.not_finite)
        __atomic_fetch_add(&j->total->not_finite, mine.not_finite, __ATOMIC_RELAXED);
    for (int i = 0; i < EXACT_SUM_WORDS; i++) {
        if (mine.words[i]) __atomic_fetch_add(&j->total->words[i], mine.words[i], __ATOMIC_RELAXED);
    }
}

void ISA(sum_squares)(device *dev, exact_sum *total, grad_buffer sums, int64_t count)
{
    parallel_for(dev, square_blocks, &(squares_job){total, sums}, count, GRAIN);
}

/* Without this, the moment of a weight that gets no gradient would decay into slow subnormals. */
VEC_INLINE vec flush_tiny(vec moment)
{
    return vec_if_less(vec_peak(vec_zero(), moment), vec_splat(TINY_MOMENT), vec_zero(), moment);
}

typedef struct {
    update_range range;
    const void *rule;
} update_job;

static void adamw_range(const void *job, int64_t begin, int64_t end, void *scratch)
{
    (void)scratch;
    const update_range r = ((const update_job *)job)->range;
    const adamw_rule rule = *(const adamw_rule *)((const update_job *)job)->rule;
    for (int64_t i = begin; i < end; i += LANES) {
        const int64_t left = end - i;
        const vec g = vec_mul(load_gradient(r.sums, i, left), vec_splat(rule.grad_scale));
        vec exp_avg = vec_mul(vec_load_n(r.exp_avg + i, left), vec_splat(rule.beta1));
        vec exp_avg_sq = vec_mul(vec_load_n(r.exp_avg_sq + i, left), vec_splat(rule.beta2));
        exp_avg = flush_tiny(vec_fma(g, vec_splat(rule.one_minus_beta1), exp_avg));
        exp_avg_sq =
            flush_tiny(vec_fma(vec_mul(g, g), vec_splat(rule.one_minus_beta2), exp_avg_sq));
        const vec denominator = vec_fma(
            vec_sqrt(exp_avg_sq), vec_splat(rule.inv_sqrt_bias_correction2), vec_splat(rule.eps));
        const vec decayed = vec_mul(vec_load_n(r.value + i, left), vec_splat(rule.decay_factor));
        vec_store_n(r.value + i,
                    vec_fma(vec_div(exp_avg, denominator), vec_splat(-rule.step_size), decayed),
                    left);
        vec_store_n(r.exp_avg + i, exp_avg, left);
        vec_store_n(r.exp_avg_sq + i, exp_avg_sq, left);
    }
    memset(grad_buffer_from(r.sums, begin).data, 0, grad_buffer_bytes(r.sums, end - begin));
}

void ISA(adamw)(device *dev, update_range range, const adamw_rule *rule)
{
    parallel_for(dev, adamw_range, &(update_job){range, rule}, range.count, GRAIN);
}

static void sgd_range(const void *job, int64_t begin, int64_t end, void *scratch)
{
    (void)scratch;
    const update_range r = ((const update_job *)job)->range;
    const sgd_rule rule = *(const sgd_rule *)((const update_job *)job)->rule;
    for (int64_t i = begin; i < end; i += LANES) {
        const int64_t left = end - i;
        const vec value = vec_load_n(r.value + i, left);
        vec g = vec_mul(load_gradient(r.sums, i, left), vec_splat(rule.grad_scale));
        g = vec_fma(value, vec_splat(rule.weight_decay), g);
        if (r.exp_avg) {
            g = flush_tiny(vec_fma(vec_load_n(r.exp_avg + i, left), vec_splat(rule.momentum), g));
            vec_store_n(r.exp_avg + i, g, left);
        }
        vec_store_n(r.value + i, vec_fma(g, vec_splat(-rule.lr), value), left);
    }
    memset(grad_buffer_from(r.sums, begin).data, 0, grad_buffer_bytes(r.sums, end - begin));
}

void ISA(sgd)(device *dev, update_range range, const sgd_rule *rule)
{
    parallel_for(dev, sgd_range, &(update_job){range, rule}, range.count, GRAIN);
}

static void nesterov_range(const void *job, int64_t begin, int64_t end, void *scratch)
{
    (void)scratch;
    const update_range r = ((const update_job *)job)->range;
    const nesterov_rule rule = *(const nesterov_rule *)((const update_job *)job)->rule;
    const vec momentum = vec_splat(rule.momentum);
    for (int64_t i = begin; i < end; i += LANES) {
        const int64_t left = end - i;
        const vec g = vec_mul(load_gradient(r.sums, i, left), vec_splat(rule.grad_scale));
        const vec term = vec_mul(g, vec_splat(rule.one_minus_momentum));
        const vec average = flush_tiny(vec_fma(vec_load_n(r.exp_avg + i, left), momentum, term));
        vec_store_n(r.exp_avg + i, average, left);
        vec_store_n(r.value + i, vec_fma(average, momentum, term), left);
    }
    memset(grad_buffer_from(r.sums, begin).data, 0, grad_buffer_bytes(r.sums, end - begin));
}

void ISA(nesterov)(device *dev, update_range range, const nesterov_rule *rule)
{
    parallel_for(dev, nesterov_range, &(update_job){range, rule}, range.count, GRAIN);
}

typedef struct {
    float *ema;
    const float *value;
    float rate;
} ema_job;

static void ema_range(const void *job, int64_t begin, int64_t end, void *scratch)
{
    (void)scratch;
    const ema_job j = *(const ema_job *)job;
    for (int64_t i = begin; i < end; i += LANES) {
        const int64_t left = end - i;
        const vec old = vec_load_n(j.ema + i, left);
        const vec gap = vec_sub(vec_load_n(j.value + i, left), old);
        vec_store_n(j.ema + i, vec_fma(gap, vec_splat(j.rate), old), left);
    }
}

void ISA(ema_update)(device *dev, float *ema, const float *value, int64_t count, float rate)
{
    parallel_for(dev, ema_range, &(ema_job){ema, value, rate}, count, GRAIN);
}
