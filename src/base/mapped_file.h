/* A part of a file that is read again and again while another program may overwrite it.
 *
 * The file is mapped, so that it needs no descriptor and may be renamed, replaced or deleted. A
 * first pass takes a checksum of each block, and every later read verifies it. So a read gives the
 * bytes of the first pass, or fails. */
#pragma once

#include "base/file.h"
#include "base/range.h"

enum { MAPPED_BLOCK = 16 << 10 };

/* All zero is a closed one. With no `path` and `checksums`, `memory` is from malloc and cannot
 * change. */
typedef struct {
    unsigned char *memory;
    range part; /* of the memory, in bytes */
    uint32_t *checksums;
    char *path;
} mapped_file;

/* Hears the bytes of the first pass, in order. All pieces but the last are whole blocks. */
typedef moiety_status piece_visitor(void *user, const unsigned char *bytes, range piece,
                                    moiety_error *err);

/* `visit` may be NULL. Close it even after a failure. */
moiety_status mapped_open(mapped_file *m, const input_file *file, range part, piece_visitor *visit,
                          void *user, moiety_error *err);
void mapped_close(mapped_file *m);

/* Copies the part into memory, if it is mapped, so that it can be read in place. */
moiety_status mapped_load(mapped_file *m, moiety_error *err);

/* Reads from any mapped files, and keeps the last block. All zero is a new one. After a failure,
 * reads give zeros. */
typedef struct {
    moiety_status status;
    moiety_error cause;
    bool has_pipe;
    int pipe[2];
    const mapped_file *file; /* that `block` is of */
    int64_t number;
    unsigned char block[MAPPED_BLOCK];
} mapped_reader;

/* `bytes` count from the start of the file's part. */
void mapped_read(mapped_reader *r, const mapped_file *m, range bytes, void *out);

/* Ends the reader, and reports its first failure. */
moiety_status mapped_reader_close(mapped_reader *r, moiety_error *err);
