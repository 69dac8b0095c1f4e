/* What the gated delta rule first does to q, k and v: the causal convolution, SiLU and the L2 norm.
 * A task takes one head's q, k or v through all sequences. */
#include "compute/cpu/kernels/delta_chunk.h"
#include "compute/cpu/kernels/typed_row.h"
#include "compute/cpu/prefetch.h"

typedef struct {
    const delta_problem *p;
    delta_part part;
    int64_t head, channel, column;
    tensor x;       /* the head's columns of qkvz */
    tensor taps;    /* [conv_kernel, dim]: the transposed weights */
    tensor history; /* [conv_kernel - 1, dim]: the rows before the sequence */
    int64_t begin;  /* the sequence's first row */
    float *scratch;
} conv_task;

static conv_task begin_task(const delta_problem *p, int64_t index, float *scratch)
{
    const delta_shape s = p->shape;
    conv_task t = {p, (delta_part)min_i64(index / s.key_heads, DELTA_V), .scratch = scratch};
    const int64_t dim = delta_part_dim(s, t.part);
    t.head = index - t.part * s.key_heads;
    t.channel = delta_channel(s, t.part, t.head);
    t.column = delta_column(s, t.part, t.head);
    t.x = tensor_cols(p->qkvz, t.column, dim);
    t.taps = take_matrix(&t.scratch, s.conv_kernel, dim);
    t.history = take_matrix(&t.scratch, s.conv_kernel - 1, dim);
    clear_matrix(t.taps);
    clear_matrix(t.history);
    ISA(delta_transpose)(t.taps, tensor_rows(p->conv, t.channel, dim));
    return t;
}

static typed_row input_row(const conv_task *t, int64_t row)
{
    if (row >= t->begin) return typed_row_at(t->x, row, 0);
    return fp32_row(tensor_row(t->history, t->history.rows + row - t->begin));
}

/* The rows of a head are too far apart for the hardware's prefetcher. */
VEC_INLINE void prefetch_ahead(tensor x, int64_t row)
{
    enum { ROWS_AHEAD = 6 };
    if (row + ROWS_AHEAD >= x.rows) return;
    const char *start = tensor_element(x, row + ROWS_AHEAD, 0);
    const size_t bytes = dtype_bytes(x.type, x.cols);
    for (size_t at = 0; at < bytes; at += LINE_BYTES) __builtin_prefetch(start + at, 0, 2);
}

/* Fills `inputs` with the row of each tap, `value` with SiLU of the convolution, and `slope`, which
 * may be NULL, with SiLU's derivative. Returns the sum of the values' squares. */
VEC_INLINE float convolve_row(const conv_task *t, int64_t row, typed_row *inputs, float *value,
                              float *slope)
{
    const tensor taps = t->taps;
    const int64_t dim = t->x.cols;
    prefetch_ahead(t->x, row);
    for (int64_t j = 0; j < taps.rows; j++) inputs[j] = input_row(t, row - (taps.rows - 1) + j);
    vec squares = vec_zero();
    for (int64_t i = 0; i < dim; i += LANES) {
        vec sum = vec_zero();
        for (int64_t j = 0; j < taps.rows; j++)
            sum =
                vec_fma(typed_load(inputs[j], i, dim - i), vec_load(tensor_row(taps, j) + i), sum);
        const vec sigmoid = vec_sigmoid(sum), silu = vec_mul(sum, sigmoid);
        vec_store_n(value + i, silu, dim - i);
        if (slope) vec_store(slope + i, vec_fma(silu, vec_sub(vec_splat(1), sigmoid), sigmoid));
        squares = vec_fma(silu, silu, squares);
    }
    return vec_sum(squares);
}

/* The factor that normalizes a q or k with this sum of squares. */
static float norm_factor(const conv_task *t, float squares)
{
    return 1 / sqrtf((squares + DELTA_L2_EPS) * (float)(t->part == DELTA_Q ? t->x.cols : 1));
}

static void forward_sequence(conv_task *t, int64_t sequence)
{
    const delta_problem *p = t->p;
    const tensor y = convolved_head(p, p->convolved, t->part, t->head);
    const int64_t end = p->starts[sequence + 1], kept = t->history.rows;
    t->begin = p->starts[sequence];
    if (p->cached) {
        t->history.data = tensor_row(p->states, p->slots[sequence]) + t->channel;
        t->history.stride = delta_channels(p->shape);
        for (int64_t j = 0; p->cached[sequence].count == 0 && j < kept; j++)
            memset(tensor_row(t->history, j), 0, (size_t)y.cols * sizeof(float));
    }
    for (int64_t row = t->begin; row < end; row++) {
        typed_row inputs[MAX_DELTA_CONV_KERNEL];
        float *value = tensor_row(y, row);
        const float squares = convolve_row(t, row, inputs, value, NULL);
        if (t->part != DELTA_V) row_scale(value, value, norm_factor(t, squares), y.cols);
    }
    for (int64_t j = 0; p->cached && j < kept; j++)
        typed_copy(fp32_row(tensor_row(t->history, j)), input_row(t, end - kept + j), y.cols);
}

static void forward_heads(const void *job, int64_t begin, int64_t end, void *scratch)
{
    for (int64_t index = begin; index < end; index++) {
        conv_task t = begin_task(job, index, scratch);
        for (int64_t sequence = 0; sequence < t.p->sequences; sequence++)
            forward_sequence(&t, sequence);
    }
}

void ISA(delta_conv)(device *dev, const delta_problem *p)
{
    parallel_for(dev, forward_heads, p, 2 * p->shape.key_heads + p->shape.value_heads, 1);
}

/* Turns dy into the gradient of the convolution's output, and adds the row's terms to `dtaps`. */
static void backward_row(const conv_task *t, int64_t row, float *dy, tensor dtaps)
{
    const int64_t dim = t->x.cols;
    float *value = t->scratch, *slope = value + dtaps.cols;
    typed_row inputs[MAX_DELTA_CONV_KERNEL];
    const float squares = convolve_row(t, row, inputs, value, slope);
    if (t->part != DELTA_V) {
        row_add_scaled(dy, value, -row_dot(value, dy, dim) / (squares + DELTA_L2_EPS), dy, dim);
        row_scale(dy, dy, norm_factor(t, squares), dim);
    }
    for (int64_t i = 0; i < dim; i += LANES) {
        const vec dsum = vec_mul(vec_load_n(dy + i, dim - i), vec_load(slope + i));
        vec_store_n(dy + i, dsum, dim - i);
        for (int64_t j = 0; j < dtaps.rows; j++) {
            float *dtap = tensor_row(dtaps, j) + i;
            vec_store(dtap, vec_fma(dsum, typed_load(inputs[j], i, dim - i), vec_load(dtap)));
        }
    }
}

/* An input row reaches `count` output rows, from its own on. */
static void input_gradient(float *dx, tensor taps, tensor dsums, int64_t row, int64_t count)
{
    for (int64_t i = 0; i < dsums.cols; i += LANES) {
        vec sum = vec_zero();
        for (int64_t j = 0; j < count; j++)
            sum = vec_fma(vec_load_n(tensor_row(dsums, row + j) + i, dsums.cols - i),
                          vec_load(tensor_row(taps, taps.rows - 1 - j) + i), sum);
        vec_store_n(dx + i, sum, dsums.cols - i);
    }
}

static void backward_heads(const void *job, int64_t begin, int64_t end, void *scratch)
{
    const delta_job *j = job;
    const delta_problem *p = j->p;
    const int64_t kernel = p->shape.conv_kernel;
    for (int64_t index = begin; index < end; index++) {
        conv_task t = begin_task(p, index, scratch);
        const tensor dy = convolved_head(p, j->d->dconvolved, t.part, t.head);
        const tensor dx = tensor_cols(j->d->dqkvz, t.column, dy.cols);
        const tensor dtaps = take_matrix(&t.scratch, kernel, dy.cols);
        clear_matrix(dtaps);
        for (const int32_t *start = p->starts; start < p->starts + p->sequences; start++) {
            t.begin = start[0];
            /* The input's gradient follows kernel - 1 rows behind. */
            for (int64_t row = start[0], done = row - (kernel - 1); done < start[1];
                 row++, done++) {
                prefetch_ahead(dx, row);
                if (row < start[1]) backward_row(&t, row, tensor_row(dy, row), dtaps);
                if (done >= start[0])
                    input_gradient(tensor_row(dx, done), t.taps, dy, done,
                                   min_i64(kernel, start[1] - done));
            }
        }
        const tensor dconv = tensor_at(j->d->dconv + t.channel * kernel, dy.cols, kernel);
        ISA(delta_transpose)(dconv, tensor_cols(dtaps, 0, dy.cols));
    }
}

void ISA(delta_conv_backward)(device *dev, const delta_problem *p, const delta_gradients *d)
{
    parallel_for(dev, backward_heads, &(delta_job){p, d},
                 2 * p->shape.key_heads + p->shape.value_heads, 1);
}
