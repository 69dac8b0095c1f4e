/* A stream of token ids over mapped files. */
#include "data/stream.h"

#include "base/integer.h"

#include <stdlib.h>
#include <sys/mman.h>

enum { PIECE = 2048 }; /* ids decoded at a time */

/* Reads rather than maps, so that a large corpus does not become resident. */
static moiety_status check_ids(const input_file *file, const integer_layout *layout,
                               int64_t vocab_size, checksum *sum, stray_id *stray,
                               moiety_error *err)
{
    enum { READ_IDS = 64 * PIECE };
    unsigned char *stored = malloc((size_t)READ_IDS * (size_t)layout->size);
    moiety_status status = stored ? MOIETY_OK : FAIL_MEMORY(err);
    for (int64_t done = 0; !status && stray->index < 0 && done < layout->count; done += PIECE) {
        const int64_t count = min_i64(PIECE, layout->count - done);
        if (done % READ_IDS == 0)
            status =
                input_read(file, layout->offset + done * layout->size, stored,
                           (size_t)(min_i64(READ_IDS, layout->count - done) * layout->size), err);
        if (status) break;
        int64_t wide[PIECE];
        int32_t ids[PIECE];
        integers_decode(wide, stored + done % READ_IDS * layout->size, count, layout);
        for (int64_t i = count - 1; i >= 0; i--) {
            if ((uint64_t)wide[i] >= (uint64_t)vocab_size) *stray = (stray_id){done + i, wide[i]};
            ids[i] = (int32_t)wide[i];
        }
        checksum_add(sum, ids, (size_t)count * sizeof *ids);
    }
    free(stored);
    return status;
}

moiety_status stream_add(token_stream *stream, const input_file *file, integer_layout layout,
                         int64_t vocab_size, stray_id *stray, moiety_error *err)
{
    *stray = (stray_id){-1};
    if (!stream->sum && !(stream->sum = checksum_new())) return FAIL_MEMORY(err);
    const moiety_status status = check_ids(file, &layout, vocab_size, stream->sum, stray, err);
    if (status || stray->index >= 0 || layout.count == 0) return status;

    stream_file *grown = realloc(stream->files, (stream->file_count + 1) * sizeof *grown);
    if (!grown) return FAIL_MEMORY(err);
    stream->files = grown;
    void *mapped = mmap(NULL, (size_t)file->size, PROT_READ, MAP_SHARED, file->descriptor, 0);
    if (mapped == MAP_FAILED) return FAIL_IO(err, "map", file->path);
    madvise(mapped, (size_t)file->size, MADV_RANDOM);
    stream->files[stream->file_count++] =
        (stream_file){mapped, (size_t)file->size, layout, stream->length};
    stream->length += layout.count;
    return MOIETY_OK;
}

void stream_close(token_stream *stream)
{
    for (size_t i = 0; i < stream->file_count; i++)
        munmap(stream->files[i].mapped, stream->files[i].mapped_bytes);
    free(stream->files);
    checksum_free(stream->sum);
    *stream = (token_stream){0};
}

uint64_t stream_fingerprint(const token_stream *stream)
{
    return stream->sum ? checksum_value(stream->sum) : checksum_of("", 0, 0);
}

static const stream_file *file_holding(const token_stream *stream, int64_t place)
{
    size_t low = 0, high = stream->file_count;
    while (high - low > 1) {
        const size_t middle = (low + high) / 2;
        *(stream->files[middle].first <= place ? &low : &high) = middle;
    }
    return &stream->files[low];
}

void stream_read(const token_stream *stream, int64_t first, int64_t count, int32_t *ids)
{
    for (int64_t done = 0; done < count;) {
        const stream_file *file = file_holding(stream, first + done);
        const int64_t at = first + done - file->first;
        const int64_t piece = min_i64(PIECE, min_i64(count - done, file->layout.count - at));
        int64_t wide[PIECE];
        integers_decode(wide, file->mapped + file->layout.offset + at * file->layout.size, piece,
                        &file->layout);
        for (int64_t i = 0; i < piece; i++) ids[done++] = (int32_t)wide[i];
    }
}
