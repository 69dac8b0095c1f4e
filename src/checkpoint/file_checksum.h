/* File checksums. A file's checksum is the sum of the hashes of its blocks, each seeded with the
 * block's index.
 *
 * Ranges that partition a file have checksums that add up to the file's checksum. So each rank
 * verifies the bytes that it loads, and no rank reads another rank's shards. */
#pragma once

#include "base/file.h"
#include "base/progress.h"
#include "base/range.h"

enum { CHECKSUM_BLOCK = 4096 };

uint64_t file_checksum_of(const void *bytes, size_t size);

/* Reads a range of the file into `to`, and adds the hashes of the blocks that start in that range
 * to `*sum`. The last block may end after the range, so `to` needs CHECKSUM_BLOCK spare bytes. */
moiety_status checksum_read(const input_file *file, range bytes, void *to, uint64_t *sum,
                            moiety_error *err);

/* Adds to `*sum` like checksum_read, but discards the bytes, so the range may have any size. */
moiety_status checksum_scan(const input_file *file, range bytes, uint64_t *sum,
                            progress_counter *progress, moiety_error *err);

typedef struct {
    int64_t bytes;
    uint64_t sum;
} file_checksum;

/* Computes a file's checksum while the file is written. A zeroed struct is an empty file. */
typedef struct {
    int64_t bytes;
    uint64_t full_blocks_sum;
    char partial_block[CHECKSUM_BLOCK];
} running_checksum;

void running_checksum_add(running_checksum *s, const void *bytes, size_t size);
file_checksum running_checksum_result(const running_checksum *s);
