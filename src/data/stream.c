/* A stream of token ids over mapped files. */
#include "data/stream.h"

#include "base/integer.h"
#include "data/places.h"

#include <stdlib.h>
#include <sys/mman.h>

enum { PIECE = 2048 }; /* ids decoded at a time */

/* A process can map only some 65,000 files, so one of up to this many bytes is read instead. */
enum { SMALL_FILE = 32 << 10 };

/* Reads rather than maps, so that a large corpus does not become resident. */
static moiety_status check_ids(const input_file *file, const integer_layout *layout,
                               int64_t vocab_size, checksum *sum, stray_id *stray,
                               moiety_error *err)
{
    enum { READ_IDS = 64 * PIECE };
    unsigned char *stored = malloc((size_t)(min_i64(READ_IDS, layout->count) * layout->size));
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

static moiety_status hold(stream_file *held, const input_file *file, moiety_error *err)
{
    if (held->size <= SMALL_FILE) {
        held->bytes = malloc(held->size);
        return held->bytes ? input_read(file, 0, held->bytes, held->size, err) : FAIL_MEMORY(err);
    }
    void *mapped;
    const moiety_status status = input_map(file, &mapped, err);
    if (!status) madvise(mapped, held->size, MADV_RANDOM);
    held->bytes = mapped;
    return status;
}

static void release(const stream_file *held)
{
    if (held->size <= SMALL_FILE)
        free(held->bytes);
    else if (held->bytes)
        munmap(held->bytes, held->size);
}

static moiety_status append(token_stream *stream, stream_file held, moiety_error *err)
{
    /* The capacity is the next power of two, so it runs out when the count is one. */
    const size_t count = stream->file_count;
    if ((count & (count - 1)) == 0) {
        stream_file *grown = realloc(stream->files, (count ? 2 * count : 1) * sizeof *grown);
        if (!grown) return FAIL_MEMORY(err);
        stream->files = grown;
    }
    stream->files[stream->file_count++] = held;
    stream->length += held.layout.count;
    return MOIETY_OK;
}

moiety_status stream_add(token_stream *stream, const input_file *file, integer_layout layout,
                         int64_t vocab_size, stray_id *stray, moiety_error *err)
{
    *stray = (stray_id){-1};
    if (!stream->sum && !(stream->sum = checksum_new())) return FAIL_MEMORY(err);
    if (layout.count == 0) return MOIETY_OK;
    stream_file held = {NULL, (size_t)file->size, layout, stream->length};
    moiety_status status = hold(&held, file, err);
    if (!status) status = check_ids(file, &layout, vocab_size, stream->sum, stray, err);
    if (!status && stray->index < 0) status = append(stream, held, err);
    if (status || stray->index >= 0) release(&held);
    return status;
}

void stream_close(token_stream *stream)
{
    for (size_t i = 0; i < stream->file_count; i++) release(&stream->files[i]);
    free(stream->files);
    checksum_free(stream->sum);
    *stream = (token_stream){0};
}

uint64_t stream_fingerprint(const token_stream *stream)
{
    return stream->sum ? checksum_value(stream->sum) : checksum_of("", 0, 0);
}

void stream_read(const token_stream *stream, int64_t first, int64_t count, int32_t *ids)
{
    for (int64_t done = 0; done < count;) {
        const stream_file *file = stream->files;
        file += file_holding(&file->first, sizeof *file, stream->file_count, first + done);
        const int64_t at = first + done - file->first;
        const int64_t piece = min_i64(PIECE, min_i64(count - done, file->layout.count - at));
        int64_t wide[PIECE];
        integers_decode(wide, file->bytes + file->layout.offset + at * file->layout.size, piece,
                        &file->layout);
        for (int64_t i = 0; i < piece; i++) ids[done++] = (int32_t)wide[i];
    }
}
