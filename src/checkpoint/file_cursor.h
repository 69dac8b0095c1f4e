/* Gathering a tensor file on its writer, a chunk at a time. All ranks divide a file into the same
 * chunks. A chunk has either tensors that are written as they come, or a part of one matrix that
 * the writer transposes once it has all of it. */
#pragma once

#include "checkpoint/tensor_files.h"

/* A matrix as its source supplies it. The file has its transpose. */
typedef struct {
    dtype type;
    int64_t rows, cols, bytes;
} source_matrix;

/* What this rank does with a file. A dry run only moves the cursor. */
typedef enum { WRITES, SENDS, DRY_RUN } cursor_role;

/* The position up to which a file has been gathered. */
typedef struct {
    const tensor_file *file;
    int writer;
    cursor_role role;
    int64_t tensor;
    range bytes_left;     /* the bytes of `tensor` that are not gathered yet */
    range sent;           /* contains the bytes of `tensor` that this rank sends */
    source_matrix matrix; /* each of the matrices of `tensor`; zeroed if it has none to transpose */
} file_cursor;

file_cursor cursor_at_start(const tensor_file *file, int writer, cursor_role role);

static inline bool cursor_is_done(const file_cursor *p)
{
    return p->tensor == range_end(p->file->tensors);
}

/* What the writer can append to its file after a chunk. At most one of the two is not zero. */
typedef struct {
    int64_t bytes;
    source_matrix finished_matrix;
} gathered_chunk;

/* Posts this rank's messages for the file's next chunk, if there is one. On the writer, they go to
 * `chunk` or to their place in `matrix`. A failure sets `*status` unless that is set already, and
 * the other messages are still posted. */
gathered_chunk cursor_gather_chunk(file_cursor *p, char *chunk, char *matrix, moiety_status *status,
                                   moiety_error *err);
