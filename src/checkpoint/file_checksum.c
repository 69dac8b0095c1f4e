/* Computing file checksums from memory, from a file, or incrementally. */
#include "checkpoint/file_checksum.h"

#include "base/checksum.h"

#include <stdlib.h>
#include <string.h>

/* `in_file` is the position of the bytes in their file. It must begin at a block boundary. */
static uint64_t sum_blocks(const char *bytes, range in_file)
{
    uint64_t sum = 0;
    for (int64_t at = 0; at < in_file.count; at += CHECKSUM_BLOCK)
        sum += checksum_of(bytes + at, (size_t)min_i64(CHECKSUM_BLOCK, in_file.count - at),
                           (uint64_t)((in_file.begin + at) / CHECKSUM_BLOCK));
    return sum;
}

uint64_t file_checksum_of(const void *bytes, size_t size)
{
    return sum_blocks(bytes, (range){0, (int64_t)size});
}

moiety_status checksum_read(const input_file *file, range bytes, void *to, uint64_t *sum,
                            moiety_error *err)
{
    const int64_t first = round_up(bytes.begin, CHECKSUM_BLOCK);
    int64_t end = range_end(bytes);
    if (first < end) end = max_i64(end, min_i64(round_up(end, CHECKSUM_BLOCK), file->size));
    const moiety_status status =
        input_read(file, bytes.begin, to, (size_t)(end - bytes.begin), err);
    if (!status && first < end)
        *sum += sum_blocks((char *)to + (first - bytes.begin), (range){first, end - first});
    return status;
}

moiety_status checksum_scan(const input_file *file, range bytes, uint64_t *sum,
                            progress_counter *progress, moiety_error *err)
{
    enum { CHUNK = 1 << 18 };
    char *chunk = malloc(CHUNK + CHECKSUM_BLOCK);
    moiety_status status = chunk ? MOIETY_OK : FAIL_MEMORY(err);
    for (int64_t at = bytes.begin; !status && at < range_end(bytes); at += CHUNK) {
        const range next = range_overlap(bytes, (range){at, CHUNK});
        status = checksum_read(file, next, chunk, sum, err);
        progress_add(progress, next.count);
    }
    free(chunk);
    return status;
}

void running_checksum_add(running_checksum *s, const void *bytes, size_t size)
{
    const char *next = bytes;
    for (int64_t left = (int64_t)size; left > 0;) {
        const int64_t buffered = s->bytes % CHECKSUM_BLOCK,
                      count = min_i64(left, CHECKSUM_BLOCK - buffered);
        if (count < CHECKSUM_BLOCK) memcpy(s->partial_block + buffered, next, (size_t)count);
        if (buffered + count == CHECKSUM_BLOCK)
            s->full_blocks_sum += sum_blocks(buffered ? s->partial_block : next,
                                             (range){s->bytes - buffered, CHECKSUM_BLOCK});
        s->bytes += count;
        next += count;
        left -= count;
    }
}

file_checksum running_checksum_result(const running_checksum *s)
{
    const int64_t buffered = s->bytes % CHECKSUM_BLOCK;
    return (file_checksum){
        s->bytes,
        s->full_blocks_sum + sum_blocks(s->partial_block, (range){s->bytes - buffered, buffered})};
}
