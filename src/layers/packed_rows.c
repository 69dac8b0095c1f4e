/* Reordering packed rows. */
#include "layers/packed_rows.h"

void move_fields(const context *cx, tensor to, tensor from, const int32_t *index)
{
    if (!cx->dev) return;
    const void *cancelled = cx->dev->cancelled;
    cx->dev->cancelled = NULL;
    if (index)
        COMPUTE(cx, combine, to, from, index, 1, NO_TENSOR);
    else
        MEMORY(cx, copy, to, from);
    cx->dev->cancelled = cancelled;
}

enum { INDEX_BATCH = 8192 };

/* Fills an array on the device, a batch at a time. */
typedef struct {
    const context *cx;
    int32_t *next;
    int count;
    int32_t batch[INDEX_BATCH];
} index_writer;

static void flush(index_writer *w)
{
    if (w->count) MEMORY(w->cx, upload, w->next, w->batch, (size_t)w->count * sizeof *w->batch);
    w->next += w->count;
    w->count = 0;
}

static void write_range(index_writer *w, int64_t begin, int64_t count)
{
    for (int64_t i = begin; i < begin + count; i++) {
        w->batch[w->count++] = (int32_t)i;
        if (w->count == INDEX_BATCH) flush(w);
    }
}

static row_span segment_at(const expert_chunk *c, int source, int64_t expert)
{
    return c->segments[source * c->experts.count + expert];
}

/* It advances through each source's range, and then restores the ranges. */
const int32_t *arrival_of_each_row(const context *cx, const chunk_round *r,
                                   const expert_chunk *experts)
{
    int32_t *index = alloc_integers(cx->scratch, r->rows);
    if (!cx->dev) return index;
    index_writer w = {cx, index};
    for (int64_t e = 0; e < experts->experts.count; e++) {
        for (int source = 0; source < experts->sources; source++) {
            const int64_t count = segment_at(experts, source, e).count;
            write_range(&w, r->received[source].begin, count);
            r->received[source].begin += count;
        }
    }
    for (int source = 0; source < experts->sources; source++)
        r->received[source].begin -= r->received[source].count;
    flush(&w);
    return index;
}

const int32_t *row_of_each_arrival(const context *cx, const chunk_round *r,
                                   const expert_chunk *experts)
{
    int32_t *index = alloc_integers(cx->scratch, r->rows);
    if (!cx->dev) return index;
    index_writer w = {cx, index};
    for (int source = 0; source < experts->sources; source++) {
        for (int64_t e = 0; e < experts->experts.count; e++) {
            const row_span segment = segment_at(experts, source, e);
            write_range(&w, segment.begin, segment.count);
        }
    }
    flush(&w);
    return index;
}
