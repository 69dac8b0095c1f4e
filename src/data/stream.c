/* A stream of token ids over mapped files. */
#include "data/stream.h"

#include "base/integer.h"
#include "data/file_index.h"

#include <stdlib.h>

enum { PIECE = 2048 }; /* ids decoded at a time */

typedef struct {
    const integer_layout *layout;
    int64_t vocab_size;
    token_stream *stream;
    invalid_id *invalid;
} id_check;

/* An id outside the vocabulary stops the scan, with a failure that has no message yet. */
static moiety_status check_ids(void *user, const unsigned char *stored, range piece,
                               moiety_error *err)
{
    (void)err;
    const id_check *c = user;
    const int64_t first = piece.begin / c->layout->size, all = piece.count / c->layout->size;
    for (int64_t done = 0; done < all; done += PIECE) {
        const int64_t count = min_i64(PIECE, all - done);
        int64_t wide[PIECE];
        int32_t ids[PIECE], largest = c->stream->largest_id;
        integers_decode(wide, stored + done * c->layout->size, count, c->layout);
        for (int64_t i = count - 1; i >= 0; i--) {
            if ((uint64_t)wide[i] >= (uint64_t)c->vocab_size)
                *c->invalid = (invalid_id){first + done + i, wide[i]};
            ids[i] = (int32_t)wide[i];
            largest = ids[i] > largest ? ids[i] : largest;
        }
        c->stream->largest_id = largest;
        if (c->invalid->index >= 0) return MOIETY_BAD_INPUT;
        checksum_add(c->stream->sum, ids, (size_t)count * sizeof *ids);
    }
    return MOIETY_OK;
}

static moiety_status append(token_stream *stream, stream_file file_entry, moiety_error *err)
{
    /* The capacity is the next power of two, so the array is full when the count is a power of
     * two. */
    const size_t count = stream->file_count;
    if ((count & (count - 1)) == 0) {
        stream_file *grown = realloc(stream->files, (count ? 2 * count : 1) * sizeof *grown);
        if (!grown) return FAIL_MEMORY(err);
        stream->files = grown;
    }
    stream->files[stream->file_count++] = file_entry;
    stream->length += file_entry.layout.count;
    return MOIETY_OK;
}

moiety_status stream_add(token_stream *stream, const input_file *file, integer_layout layout,
                         int64_t vocab_size, invalid_id *invalid, moiety_error *err)
{
    *invalid = (invalid_id){-1};
    if (!stream->sum && !(stream->sum = checksum_new())) return FAIL_MEMORY(err);
    if (layout.count == 0) return MOIETY_OK;
    stream_file file_entry = {.layout = layout, .first = stream->length};
    moiety_status status = mapped_open(
        &file_entry.ids, file, (range){layout.offset, layout.count * layout.size}, check_ids,
        &(id_check){
            .layout = &layout, .vocab_size = vocab_size, .stream = stream, .invalid = invalid},
        err);
    if (!status) status = append(stream, file_entry, err);
    if (status) mapped_close(&file_entry.ids);
    return invalid->index >= 0 ? MOIETY_OK : status;
}

void stream_close(token_stream *stream)
{
    for (size_t i = 0; i < stream->file_count; i++) mapped_close(&stream->files[i].ids);
    free(stream->files);
    checksum_free(stream->sum);
    *stream = (token_stream){0};
}

uint64_t stream_fingerprint(const token_stream *stream)
{
    return stream->sum ? checksum_value(stream->sum) : checksum_of("", 0, 0);
}

void stream_read(const token_stream *stream, mapped_reader *reader, int64_t first, int64_t count,
                 int32_t *ids)
{
    for (int64_t done = 0; done < count;) {
        const stream_file *file = stream->files;
        file += find_file_index(&file->first, sizeof *file, stream->file_count, first + done);
        const int64_t at = first + done - file->first;
        const int64_t piece = min_i64(PIECE, min_i64(count - done, file->layout.count - at));
        int64_t wide[PIECE];
        unsigned char stored[sizeof wide];
        const int64_t size = file->layout.size;
        mapped_read(reader, &file->ids, (range){at * size, piece * size}, stored);
        integers_decode(wide, stored, piece, &file->layout);
        for (int64_t i = 0; i < piece; i++) ids[done++] = (int32_t)wide[i];
    }
}
