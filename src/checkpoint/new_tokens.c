/* Initializing the rows that a pretrained model gains when its vocabulary grows.
 *
 * Each rank that owns a new row computes the whole mean, in fp64 and in the order of the rows, so
 * the result does not depend on the layout. */
#include "checkpoint/new_tokens.h"

#include <stdlib.h>
#include <string.h>

bool has_token_rows(const param_table *params, int64_t index)
{
    const task *t = task_of(&params->spec);
    if (!t->tied_embedding_name || params->entries[index].decl->module.kind == MODULE_BLOCK)
        return false;
    const tensor_name name = param_declared_name(&params->entries[index]);
    return strcmp(name.text, t->tied_embedding_name) == 0 ||
           strcmp(name.text, t->tied_head_name) == 0;
}

int64_t reader_stored_size(const tensor_reader *r, int64_t index)
{
    const param_info *p = &r->params->entries[index];
    return param_size(p) -
           (r->new_tokens && has_token_rows(r->params, index) ? r->new_tokens * p->cols : 0);
}

/* Leaves the mean of the stored rows in `mean`, rounded to the type in which the entry is saved. */
static moiety_status compute_mean(float *mean, tensor_cursor *c, int64_t index, moiety_error *err)
{
    const param_info *p = &c->reader->params->entries[index];
    const int64_t size = reader_stored_size(c->reader, index), rows = size / p->cols;
    double *sums = calloc((size_t)p->cols, sizeof *sums);
    moiety_status status = sums ? MOIETY_OK : FAIL_MEMORY(err);
    for (int64_t first = 0, col = 0; !status && first < size; first += CURSOR_CHUNK) {
        const int64_t count = min_i64(CURSOR_CHUNK, size - first);
        status = cursor_read(c, index, (range){first, count}, err);
        for (int64_t i = 0; !status && i < count; i++) {
            sums[col] += c->chunk[i];
            if (++col == p->cols) col = 0;
        }
    }
    for (int64_t col = 0; !status && col < p->cols; col++) {
        dtype_from_floats(&mean[col], p->saved_type, &(float){(float)(sums[col] / (double)rows)},
                          1);
        dtype_to_floats(&mean[col], p->saved_type, 1);
    }
    free(sums);
    return status;
}

moiety_status load_new_rows(tensor_cursor *c, const flat_buffer *into, int64_t index,
                            moiety_error *err)
{
    const param_info *p = &c->reader->params->entries[index];
    const int64_t stored = reader_stored_size(c->reader, index);
    const range owned = shard_plan_elements(into->plan, index, OWNED);
    const range added = range_overlap(owned, (range){stored, param_size(p) - stored});
    char *to = flat_buffer_slice(into, index, OWNED).data;
    if (!to || added.count == 0) return MOIETY_OK;

    float *mean = malloc((size_t)p->cols * sizeof *mean);
    const moiety_status status = mean ? compute_mean(mean, c, index, err) : FAIL_MEMORY(err);
    device *dev = into->memory.dev;
    for (int64_t at = added.begin, count; !status && at < range_end(added); at += count) {
        const int64_t col = at % p->cols;
        count = min_i64(min_i64(p->cols - col, range_end(added) - at), CURSOR_CHUNK);
        dtype_from_floats(c->chunk, p->type, mean + col, count);
        dev->memory->upload(dev, to + dtype_bytes(p->type, at - owned.begin), c->chunk,
                            dtype_bytes(p->type, count));
    }
    free(mean);
    return status;
}
