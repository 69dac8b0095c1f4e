/* A byte range of a file that is read many times, while another program may overwrite the file.
 *
 * The file is memory-mapped, so it needs no descriptor and may be renamed, replaced or deleted.
 * Opening it computes a checksum of each block, and every later read verifies that checksum. So a
 * read returns the original bytes, or fails. */
#pragma once

#include "base/file.h"
#include "base/range.h"

enum { MAPPED_BLOCK = 16 << 10 };

/* A zeroed struct is a closed file. If `path` and `checksums` are NULL, `memory` is a private copy
 * from malloc. */
typedef struct {
    unsigned char *memory;
    range part; /* the byte range within `memory` */
    uint32_t *checksums;
    char *path;
} mapped_file;

/* Receives the file's bytes, in order, while mapped_open computes the checksums. Every piece but
 * the last is a whole number of blocks. */
typedef moiety_status piece_visitor(void *user, const unsigned char *bytes, range piece,
                                    moiety_error *err);

/* `visit` may be NULL. Close `m` even after a failure. */
moiety_status mapped_open(mapped_file *m, const input_file *file, range part, piece_visitor *visit,
                          void *user, moiety_error *err);
void mapped_close(mapped_file *m);

/* Replaces the mapping with a private copy, so that `memory` can be read directly. */
moiety_status mapped_load(mapped_file *m, moiety_error *err);

/* Reads from any number of mapped files, and caches the last block. A zeroed struct is a new
 * reader. After a failure, reads return zeros. */
typedef struct {
    moiety_status status;
    moiety_error cause;
    bool has_pipe;
    int pipe[2];
    const mapped_file *file; /* the file that `block` came from */
    int64_t number;
    unsigned char block[MAPPED_BLOCK];
} mapped_reader;

/* Copies the range `bytes`, which is relative to the start of `m->part`, to `out`. */
void mapped_read(mapped_reader *r, const mapped_file *m, range bytes, void *out);

/* Closes the reader, and returns its first failure. */
moiety_status mapped_reader_close(mapped_reader *r, moiety_error *err);
