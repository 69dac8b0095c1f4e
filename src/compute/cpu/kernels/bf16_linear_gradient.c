/* The weight gradients of dense and grouped GEMMs, in bf16 precision: dy^T x.
 *
 * A task owns a block of one weight. For each block of tokens it packs x as B, and dy^T as A, a
 * band at a time. After the last block, each strip of sums goes to the accumulator. */
#include "compute/cpu/kernels/accumulate.h"
#include "compute/cpu/kernels/bf16_gemm.h"
#include "compute/cpu/kernels/gradient_job.h"

enum {
    BLOCK_TOKENS = 768,
    BAND = 192, /* columns of dy packed together; whole strips for every unit */
    /* A task that has several blocks of tokens keeps all its sums between them. */
    MAX_KEPT_SUMS = 256 * 1024,
};

typedef struct {
    bf16_tile x[MAX_PACKED / (TILE_SIDE * TILE_SIDE)];
    bf16_tile dy[BAND / TILE_SIDE * (BLOCK_TOKENS / TILE_DEPTH)];
    float sums[MAX_KEPT_SUMS];
    widened_operands widened;
    row_block rows;
} workspace;
_Static_assert(sizeof(workspace) <= SCRATCH_BYTES, "a thread's scratch holds the workspace");
_Static_assert(BLOCK_TOKENS % TILE_DEPTH == 0 && (int)BLOCK_TOKENS <= (int)MAX_COLS,
               "a block of tokens is whole tiles, and fits in a row_block");
_Static_assert(MAX_KEPT_SUMS >= BAND * (MAX_COLS + LANES), "the sums of a band can be kept");

/* The distance between rows of sums, which is padded for the cache. */
static int64_t sums_stride(int64_t cols)
{
    return round_up(cols, LANES) + LANES;
}

/* One block of a task's tokens. */
typedef struct {
    range tokens;
    bool is_first, is_last;
} token_block;

/* Sets a strip's sums to the caller's partial sums if it resumes from those, and otherwise to 0. */
static void start_strip(const gradient_job *g, const gradient_task *t, const unit_gemm *m,
                        int64_t first)
{
    for (int64_t i = 0; i < m->rows; i++) {
        float *sums = m->c + i * m->c_stride;
        memset(sums, 0, (size_t)m->c_stride * sizeof *sums);
        if (g->chunking.resume)
            memcpy(sums, tensor_row(t->partial, first + i), (size_t)t->cols * sizeof *sums);
    }
}

static vec finish_strip(const gradient_job *g, const gradient_task *t, const unit_gemm *m,
                        int64_t first, vec peak)
{
    for (int64_t i = 0; i < m->rows; i++) {
        const float *sums = m->c + i * m->c_stride;
        const int64_t at = (t->row + first + i) * g->x.from.cols + t->col;
        if (g->chunking.hold || g->chunking.overwrite)
            memcpy(tensor_row(t->partial, first + i), sums, (size_t)t->cols * sizeof *sums);
        else
            peak = ISA(grad_accum_add)(t->out, at, sums, t->cols, peak);
    }
    return peak;
}

static void prefetch_accumulators(prefetch_list *list, const gradient_job *g,
                                  const gradient_task *t, range rows)
{
    const grad_buffer all = {t->out.sums ? (void *)t->out.sums : t->out.fp32, !t->out.sums};
    for (int64_t row = t->row + rows.begin;
         row < t->row + range_end(rows) && unit_prefetches_more(as_cpu(g->dev)->unit, list); row++)
        prefetch_add(list, grad_buffer_from(all, row * g->x.from.cols + t->col).data,
                     (int64_t)grad_buffer_bytes(all, t->cols));
}

/* Multiplies the packed band, which has these rows of the task's block. */
static vec multiply_band(const gradient_job *g, const gradient_task *t, token_block b, range band,
                         workspace *work, vec peak)
{
    const matrix_unit *unit = as_cpu(g->dev)->unit;
    const bool needs_start = b.is_first && (g->chunking.resume || b.tokens.count == 0);
    prefetch_list prefetch;
    unit_gemm m = {.cols = t->cols,
                   .depth = b.tokens.count,
                   .b = work->x,
                   .c_stride = sums_stride(t->cols),
                   .resume = !b.is_first || needs_start,
                   .prefetch = prefetch.at};
    for (int64_t first = band.begin; first < range_end(band); first += m.rows) {
        m.rows = min_i64(unit->strip_rows, range_end(band) - first);
        m.same_b = first > 0;
        m.a = work->dy + (first - band.begin) / TILE_SIDE * depth_tiles(m.depth);
        m.c = work->sums + (b.is_first && b.is_last ? 0 : first * m.c_stride);
        if (needs_start) start_strip(g, t, &m, first);
        prefetch.count = 0;
        if (b.is_last && !g->chunking.hold)
            prefetch_accumulators(&prefetch, g, t, (range){first, m.rows});
        m.prefetch_count = prefetch.count;
        bf16_multiply(unit, &m, &work->widened);
        if (b.is_last) peak = finish_strip(g, t, &m, first, peak);
    }
    return peak;
}

static void run_task(const gradient_job *g, const gradient_task *t, workspace *work)
{
    const int64_t step = even_piece(t->span.count, BLOCK_TOKENS, TILE_DEPTH);
    vec peak = vec_zero();
    int64_t done = 0;
    do {
        const int64_t count = min_i64(step, t->span.count - done);
        const token_block b = {
            {t->span.begin + done, count}, done == 0, done + count == t->span.count};
        row_block_init(&work->rows, g->x, b.tokens, (range){t->col, t->cols});
        ISA(bf16_pack_b)(work->x, &work->rows, false);
        for (int64_t first = 0; first < t->rows; first += BAND) {
            const range band = {first, min_i64(BAND, t->rows - first)};
            row_block_init(&work->rows, g->dy, b.tokens, (range){t->dy_col + first, band.count});
            ISA(bf16_pack_a)(work->dy, &work->rows, true);
            peak = multiply_band(g, t, b, band, work, peak);
        }
        done += count;
    } while (done < t->span.count);
    ISA(grad_accum_report_peak)(t->out, peak);
}

static void run_tasks(const void *job, int64_t begin, int64_t end, void *scratch)
{
    const gradient_job *g = job;
    gradient_task t;
    unit_begin(as_cpu(g->dev)->unit);
    for (int64_t number = begin; number < end; number++) {
        if (ISA(gradient_task_at)(&t, g, number)) run_task(g, &t, scratch);
    }
    unit_end(as_cpu(g->dev)->unit);
}

void ISA(bf16_gradient)(device *dev, gradient_job *g, int64_t most, int64_t tallest)
{
    task_shape largest = {tallest,
                          bf16_block_cols(dev, g->x.from.cols, min_i64(most, BLOCK_TOKENS))};
    if (most > BLOCK_TOKENS)
        largest.rows =
            even_piece(tallest, MAX_KEPT_SUMS / sums_stride(largest.cols) / BAND * BAND, TILE_SIDE);
    g->task = gradient_task_shape(g, largest);
    ISA(gradient_run_tasks)(dev, g, run_tasks);
}
