/* The checksum of a file: the sum of the checksums of its blocks, each seeded with its number.
 *
 * Any ranges that cover a file once give sums that add up to the file's. So ranks check what they
 * load as they load it, and none reads another's slices. */
#pragma once

#include "base/file.h"
#include "base/progress.h"
#include "base/range.h"

enum { FILE_BLOCK = 4096 };

uint64_t file_sum_of(const void *bytes, size_t size);

/* Reads some bytes, and adds the blocks that start among them to `*sum`. `to` needs room for
 * FILE_BLOCK bytes more. */
moiety_status summed_read(const input_file *file, range bytes, void *to, uint64_t *sum,
                          moiety_error *err);

/* Likewise for any number of bytes, keeping none. */
moiety_status summed_scan(const input_file *file, range bytes, uint64_t *sum,
                          progress_counter *progress, moiety_error *err);

typedef struct {
    int64_t bytes;
    uint64_t sum;
} file_facts;

/* Sums a file while it is written. All zero is an empty one. */
typedef struct {
    int64_t bytes;
    uint64_t of_whole_blocks;
    char rest[FILE_BLOCK];
} running_sum;

void running_sum_add(running_sum *s, const void *bytes, size_t size);
file_facts running_sum_facts(const running_sum *s);
