/* The checksum of a file. */
#include "checkpoint/file_sum.h"

#include "base/checksum.h"

#include <stdlib.h>
#include <string.h>

/* `place` says where the bytes lie in their file, and starts a block. */
static uint64_t sum_blocks(const char *bytes, range place)
{
    uint64_t sum = 0;
    for (int64_t at = 0; at < place.count; at += FILE_BLOCK)
        sum += checksum_of(bytes + at, (size_t)min_i64(FILE_BLOCK, place.count - at),
                           (uint64_t)((place.begin + at) / FILE_BLOCK));
    return sum;
}

uint64_t file_sum_of(const void *bytes, size_t size)
{
    return sum_blocks(bytes, (range){0, (int64_t)size});
}

moiety_status summed_read(const input_file *file, range bytes, void *to, uint64_t *sum,
                          moiety_error *err)
{
    const int64_t first = round_up(bytes.begin, FILE_BLOCK);
    int64_t end = range_end(bytes);
    if (first < end) end = max_i64(end, min_i64(round_up(end, FILE_BLOCK), file->size));
    const moiety_status status =
        input_read(file, bytes.begin, to, (size_t)(end - bytes.begin), err);
    if (!status && first < end)
        *sum += sum_blocks((char *)to + (first - bytes.begin), (range){first, end - first});
    return status;
}

moiety_status summed_scan(const input_file *file, range bytes, uint64_t *sum,
                          progress_counter *progress, moiety_error *err)
{
    enum { PIECE = 1 << 18 };
    char *piece = malloc(PIECE + FILE_BLOCK);
    moiety_status status = piece ? MOIETY_OK : FAIL_MEMORY(err);
    for (int64_t at = bytes.begin; !status && at < range_end(bytes); at += PIECE) {
        const range next = range_overlap(bytes, (range){at, PIECE});
        status = summed_read(file, next, piece, sum, err);
        progress_add(progress, next.count);
    }
    free(piece);
    return status;
}

void running_sum_add(running_sum *s, const void *bytes, size_t size)
{
    const char *next = bytes;
    for (int64_t left = (int64_t)size; left > 0;) {
        const int64_t held = s->bytes % FILE_BLOCK, count = min_i64(left, FILE_BLOCK - held);
        if (count < FILE_BLOCK) memcpy(s->rest + held, next, (size_t)count);
        if (held + count == FILE_BLOCK)
            s->of_whole_blocks +=
                sum_blocks(held ? s->rest : next, (range){s->bytes - held, FILE_BLOCK});
        s->bytes += count;
        next += count;
        left -= count;
    }
}

file_facts running_sum_facts(const running_sum *s)
{
    const int64_t held = s->bytes % FILE_BLOCK;
    return (file_facts){s->bytes,
                        s->of_whole_blocks + sum_blocks(s->rest, (range){s->bytes - held, held})};
}
