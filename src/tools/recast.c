/* Reading tensors for the writer, in another type. */
#include "tools/recast.h"

#include <stdlib.h>

moiety_status narrow(void *to, dtype type, const float *values, int64_t count, const char *name,
                     moiety_error *err)
{
    const int64_t fitted = dtype_from_floats(to, type, values, count);
    if (fitted == count) return MOIETY_OK;
    return REFUSE(err, "%s holds %g, which is too large for %s; convert to %s instead", name,
                  (double)values[fitted], dtype_torch_name(type),
                  type == DTYPE_F16 ? "bf16" : "fp32");
}

static stored_tensor as_written(const recast *r, const listed_tensor *t)
{
    const stored_tensor *from = &t->stored;
    if (r->type == DTYPE_OTHER || from->type == DTYPE_OTHER) return *from;
    return stored_as(from->name, r->type, from->shape);
}

static stored_tensor describe(const tensor_set *set, int64_t index, tensor_name *room)
{
    (void)room;
    const recast *r = set->source;
    return as_written(r, r->order[index]);
}

static moiety_status gather(const tensor_set *set, int64_t index, range bytes, int rank, void *to,
                            moiety_error *err)
{
    (void)rank;
    recast *r = set->source;
    const listed_tensor *t = r->order[index];
    if (as_written(r, t).type == t->stored.type) {
        progress_add(r->progress, bytes.count);
        return listing_read(&r->from, t, bytes, to, err);
    }
    const int64_t size = (int64_t)dtype_size(r->type),
                  stored_size = (int64_t)dtype_size(t->stored.type);
    const int64_t count = bytes.count / size;
    const range stored = {bytes.begin / size * stored_size, count * stored_size};
    const moiety_status status = listing_read(&r->from, t, stored, r->piece, err);
    if (status) return status;
    progress_add(r->progress, stored.count);
    dtype_to_floats(r->piece, t->stored.type, count);
    const moiety_status narrowed = narrow(to, r->type, r->piece, count, t->stored.name, err);
    if (narrowed) error_prefix(err, "%s", r->from.files.items[t->file]);
    return narrowed;
}

/* The power of two, up to 8, that its numbers want to be aligned to. */
static int alignment_of(stored_tensor t)
{
    const double size = t.bytes ? (double)t.bytes / shape_elements(t.shape) : 1;
    return size >= 8 ? 8 : size >= 4 ? 4 : size >= 2 ? 2 : 1;
}

/* Wider numbers go first, so that all are aligned. */
moiety_status recast_as_set(recast *r, const char *stem, tensor_set *set, moiety_error *err)
{
    const listing *l = &r->from;
    if (l->count == 0)
        return REFUSE(err, "%s holds no tensors; is it the right file?", l->files.items[0]);
    r->order = calloc((size_t)l->count, sizeof(const listed_tensor *));
    r->piece = malloc(WRITER_PIECE / sizeof(uint16_t) * sizeof(double));
    if (!r->order || !r->piece) return FAIL_MEMORY(err);
    int64_t placed = 0;
    for (int alignment = 8; alignment > 0; alignment /= 2) {
        for (int64_t i = 0; i < l->count; i++) {
            if (alignment_of(as_written(r, &l->tensors[i])) == alignment)
                r->order[placed++] = &l->tensors[i];
        }
    }
    *set = (tensor_set){stem, l->count, r, describe, gather};
    return MOIETY_OK;
}

void recast_free(recast *r)
{
    listing_free(&r->from);
    free(r->order);
    free(r->piece);
}
