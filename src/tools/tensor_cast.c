/* Reading tensors for the writer, and casting them to another dtype. */
#include "tools/tensor_cast.h"

#include <stdlib.h>

moiety_status cast_floats(void *to, dtype type, const float *values, int64_t count,
                          const char *name, moiety_error *err)
{
    const int64_t converted = dtype_from_floats(to, type, values, count);
    if (converted == count) return MOIETY_OK;
    return REFUSE(err, "%s holds %g, which is too large for %s; convert to %s instead", name,
                  (double)values[converted], dtype_torch_name(type),
                  type == DTYPE_F16 ? "bf16" : "fp32");
}

static stored_tensor as_written(const tensor_cast *cast, const listed_tensor *t)
{
    const stored_tensor *from = &t->stored;
    const bool is_dequantized = dtype_named(from->type_name) != from->type;
    if (cast->type == DTYPE_OTHER || from->type == DTYPE_OTHER ||
        (name_has_prefix(from->name, cast->carried_prefixes) && !is_dequantized))
        return *from;
    return stored_tensor_make(from->name, cast->type, from->shape);
}

static stored_tensor describe(const tensor_set *set, int64_t index, tensor_name *name)
{
    (void)name;
    const tensor_cast *cast = set->source;
    return as_written(cast, cast->order[index]);
}

static moiety_status gather(const tensor_set *set, int64_t index, range bytes, int rank, void *to,
                            moiety_error *err)
{
    (void)rank;
    tensor_cast *cast = set->source;
    const listed_tensor *t = cast->order[index];
    if (as_written(cast, t).type == t->stored.type) {
        progress_add(cast->progress, bytes.count);
        return dequantized_read(&cast->dequantized, &cast->from, t, bytes, to, err);
    }
    const range elements = elements_in(bytes, cast->type);
    const int64_t count = elements.count, stored_size = (int64_t)dtype_size(t->stored.type);
    const range stored = {elements.begin * stored_size, count * stored_size};
    const moiety_status status =
        dequantized_read(&cast->dequantized, &cast->from, t, stored, cast->chunk, err);
    if (status) return status;
    progress_add(cast->progress, stored.count);
    dtype_to_floats(cast->chunk, t->stored.type, count);
    const moiety_status cast_status =
        cast_floats(to, cast->type, cast->chunk, count, t->stored.name, err);
    if (cast_status) error_prefix(err, "%s", cast->from.files.items[t->file]);
    return cast_status;
}

/* Returns the alignment that the tensor's elements need: a power of two up to 8. */
static int alignment_of(stored_tensor t)
{
    const double size = t.bytes ? (double)t.bytes / shape_elements(t.shape) : 1;
    return size >= 8 ? 8 : size >= 4 ? 4 : size >= 2 ? 2 : 1;
}

/* Tensors with wider elements come first, so that all tensors are aligned. */
moiety_status tensor_cast_as_set(tensor_cast *cast, const char *stem, tensor_set *set,
                                 moiety_error *err)
{
    const listing *l = &cast->from;
    const moiety_status status = cast->type == DTYPE_OTHER
                                     ? MOIETY_OK
                                     : dequantized_open(&cast->dequantized, &cast->from, err);
    if (status) return status;
    if (l->count == 0)
        return REFUSE(err, "%s holds no tensors; is it the right file?", l->files.items[0]);
    cast->order = calloc((size_t)l->count, sizeof(const listed_tensor *));
    cast->chunk = malloc(WRITER_CHUNK / sizeof(uint16_t) * sizeof(double));
    if (!cast->order || !cast->chunk) return FAIL_MEMORY(err);
    int64_t placed = 0;
    for (int alignment = 8; alignment > 0; alignment /= 2) {
        for (int64_t i = 0; i < l->count; i++) {
            if (alignment_of(as_written(cast, &l->tensors[i])) == alignment)
                cast->order[placed++] = &l->tensors[i];
        }
    }
    *set = (tensor_set){
        .stem = stem, .count = l->count, .source = cast, .describe = describe, .gather = gather};
    return MOIETY_OK;
}

void tensor_cast_free(tensor_cast *cast)
{
    dequantized_free(&cast->dequantized);
    listing_free(&cast->from);
    free(cast->order);
    free(cast->chunk);
}
