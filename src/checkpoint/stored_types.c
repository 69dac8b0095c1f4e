/* Choosing the dtypes of frozen tensors from those in which they are stored. */
#include "checkpoint/reader.h"

#include <string.h>

/* Returns the dtype of the entries that are saved in one tensor, or fp32 if they have several. */
static dtype common_type(const tensor_reader *r, range entries)
{
    const dtype first = reader_stored_type(r, entries.begin);
    for (int64_t i = entries.begin; i < range_end(entries); i++) {
        if (reader_stored_type(r, i) != first) return DTYPE_F32;
    }
    return first;
}

static void set_stored_types(param_table *params, range entries, dtype type)
{
    for (int64_t i = entries.begin; i < range_end(entries); i++)
        param_set_stored_type(&params->entries[i], type);
}

void reader_keep_stored_types(const tensor_reader *r, param_table *params)
{
    for (int64_t i = 0; i < params->base_count; i = range_end(params_saved_with(params, i))) {
        const range entries = params_saved_with(params, i);
        set_stored_types(params, entries, common_type(r, entries));
    }
}

/* Compares the start of an entry, which is enough to tell one that was trained before it was
 * frozen. */
static moiety_status compare_starts(bool *equal, tensor_cursor *a, tensor_cursor *b, int64_t index,
                                    moiety_error *err)
{
    const range start = {0, min_i64(SUMS_BLOCK, param_size(&a->reader->params->entries[index]))};
    moiety_status status = cursor_read(a, index, start, err);
    if (!status) status = cursor_read(b, index, start, err);
    *equal = !status && memcmp(a->chunk, b->chunk, (size_t)start.count * sizeof(float)) == 0;
    return status;
}

moiety_status reader_keep_prequantized_types(const tensor_reader *initial,
                                             const tensor_reader *checkpoint, param_table *params,
                                             const moiety_comm *world, moiety_error *err)
{
    const range own =
        range_part(params->base_count, moiety_comm_size(world), moiety_comm_rank(world));
    tensor_cursor a = {0}, b = {0};
    moiety_status status = cursor_init(&a, initial, err);
    if (!status) status = cursor_init(&b, checkpoint, err);
    for (int64_t i = 0; !status && i < params->base_count;
         i = range_end(params_saved_with(params, i))) {
        const range entries = params_saved_with(params, i);
        const dtype type = common_type(initial, entries);
        param_info held = params->entries[i];
        param_set_stored_type(&held, type);
        bool equal = dtype_is_prequantized(held.type) &&
                     held.saved_type == reader_stored_type(checkpoint, i);
        const range compared = range_overlap(entries, own);
        for (int64_t j = compared.begin; equal && j < range_end(compared); j++)
            status = compare_starts(&equal, &a, &b, j, err);
        if (equal) set_stored_types(params, entries, type);
    }
    cursor_free(&a);
    cursor_free(&b);
    return status;
}
