/* Gathering a tensor file on its writer, a chunk at a time. */
#include "checkpoint/file_cursor.h"

enum { MAX_ELEMENT_BYTES = 8 };

static source_matrix matrix_of(const stored_tensor *t)
{
    if (!t->bytes || !(t->transposed || t->interleaved_parts)) return (source_matrix){0};
    const int64_t bytes = t->transposed ? t->bytes / t->shape.length[0] : t->bytes;
    const int64_t rows = t->transposed ? t->shape.length[2] : t->interleaved_parts;
    return (source_matrix){t->type, rows, elements_in((range){0, bytes}, t->type).count / rows,
                           bytes};
}

static void move_to_tensor(file_cursor *p, int64_t index)
{
    const tensor_set *set = p->file->set;
    p->tensor = index;
    p->matrix = (source_matrix){0};
    if (cursor_is_done(p)) return;
    tensor_name name;
    const stored_tensor t = set->describe(set, index, &name);
    p->matrix = matrix_of(&t);
    p->bytes_left = (range){0, t.bytes};
    if (p->role == SENDS) p->sent = set->sent_bytes(set, index, p->writer);
}

file_cursor cursor_at_start(const tensor_file *file, int writer, cursor_role role)
{
    file_cursor p = {.file = file, .writer = writer, .role = role};
    move_to_tensor(&p, file->tensors.begin);
    return p;
}

/* Gathers the next bytes of the cursor's tensor into the range `room` of `to`, or a start of it.
 * Returns their number. */
static int64_t gather_next(file_cursor *p, char *to, range room, moiety_status *status,
                           moiety_error *err)
{
    const tensor_set *set = p->file->set;
    const range bytes = {p->bytes_left.begin, min_i64(p->bytes_left.count, room.count)};
    if (p->role == WRITES || range_overlap(bytes, p->sent).count) {
        const moiety_status gathered = set->gather(
            set, p->tensor, bytes, p->writer, to ? to + room.begin : NULL, *status ? NULL : err);
        if (!*status) *status = gathered;
    }
    p->bytes_left = (range){range_end(bytes), p->bytes_left.count - bytes.count};
    if (p->bytes_left.count == 0) move_to_tensor(p, p->tensor + 1);
    return bytes.count;
}

gathered_chunk cursor_gather_chunk(file_cursor *p, char *chunk, char *matrix, moiety_status *status,
                                   moiety_error *err)
{
    gathered_chunk result = {0};
    const source_matrix m = p->matrix;
    if (m.bytes) {
        const int64_t at = p->bytes_left.begin % m.bytes;
        const range room = {at, min_i64(WRITER_CHUNK, m.bytes - at)};
        if (at + gather_next(p, matrix, room, status, err) == m.bytes) result.finished_matrix = m;
        return result;
    }
    while (!cursor_is_done(p) && !p->matrix.bytes &&
           WRITER_CHUNK - result.bytes >= MAX_ELEMENT_BYTES) {
        const int64_t room = (WRITER_CHUNK - result.bytes) / MAX_ELEMENT_BYTES * MAX_ELEMENT_BYTES;
        result.bytes += gather_next(p, chunk, (range){result.bytes, room}, status, err);
    }
    return result;
}
