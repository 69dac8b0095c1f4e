/* A byte range of a file that is read many times, while another program may overwrite the file.
 *
 * The file is memory-mapped, so it needs no descriptor and may be renamed, replaced or deleted.
 * Each block has a checksum, which every read verifies. So a read returns the original bytes, or
 * fails. */
#pragma once

#include "base/buffer.h"
#include "base/file.h"
#include "base/range.h"

enum { MAPPED_BLOCK = 16 << 10 };

/* A zeroed struct is a closed file. If `path` is NULL, `memory` is a private copy from malloc, and
 * there are no checksums. */
typedef struct {
    unsigned char *memory;
    range part; /* the byte range within `memory` */
    char *path;
    int64_t offset; /* of `part` in the file */
    unsigned char *checksums;
    range checksum_part; /* The count is 0 unless `checksums` is a mapping too. */
} mapped_file;

/* Appends the checksums of consecutive blocks, the last of which may be short. */
void add_block_checksums(byte_buffer *checksums, const void *bytes, size_t size);

/* The bytes that the checksums of `size` bytes take. */
int64_t block_checksums_size(int64_t size);

/* Opens a range, and reads it once to compute its checksums. Close `m` even after a failure. */
moiety_status mapped_open(mapped_file *m, const input_file *file, range part, moiety_error *err);

/* Opens a range whose checksums are stored in the file `checksums`, from `offset` on. It reads only
 * a small range, which it verifies at once. Close `m` even after a failure. */
moiety_status mapped_open_checked(mapped_file *m, const input_file *file, range part,
                                  const input_file *checksums, int64_t offset, moiety_error *err);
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
