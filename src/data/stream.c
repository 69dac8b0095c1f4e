/* A stream of token ids over mapped files. */
#include "data/stream.h"

#include "base/checksum.h"
#include "base/folder.h"
#include "base/integer.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { PIECE = 2048 }; /* ids decoded at a time */

/* Kinds of file whose bytes a user would not mean as text. */
static const char *const unread_kinds[] = {".jsonl", ".ndjson", ".bin",        ".gz",  ".zst",
                                           ".bz2",   ".xz",     ".zip",        ".npz", ".parquet",
                                           ".arrow", ".pt",     ".safetensors"};

static moiety_status find_layout(integer_layout *layout, const input_file *file,
                                 tokenizer_kind kind, moiety_error *err)
{
    char magic[NPY_MAGIC_SIZE] = {0};
    const moiety_status status =
        input_read(file, 0, magic, (size_t)min_i64(file->size, sizeof magic), err);
    if (status) return status;
    if (text_ends_with(file->path, ".npy") || memcmp(magic, NPY_MAGIC, sizeof magic) == 0)
        return npy_read_layout(layout, file, err);

    for (size_t i = 0; i < COUNT_OF(unread_kinds); i++) {
        if (text_ends_with(file->path, unread_kinds[i]))
            return REFUSE(err,
                          "%s: this version does not read %s files; give plain text, or token ids "
                          "in a .npy file",
                          file->path, unread_kinds[i]);
    }
    if (memcmp(magic, "\x1f\x8b\x08", 3) == 0 || memcmp(magic, "\x28\xb5\x2f\xfd", 4) == 0)
        return REFUSE(err, "%s is compressed, which this version does not read; unpack it",
                      file->path);
    if (kind == TOKENIZER_OTHER)
        return REFUSE(err,
                      "%s is text, and this version applies no tokenizer but `bytes`; tokenize it "
                      "with the model's "
                      "own and give the ids in a .npy file",
                      file->path);
    *layout = (integer_layout){.count = file->size, .size = 1};
    return MOIETY_OK;
}

static moiety_status refuse_id(const input_file *file, const integer_layout *layout, int64_t index,
                               int64_t id, int64_t vocab_size, moiety_error *err)
{
    if (layout->offset == 0)
        return REFUSE(err,
                      "%s: byte %lld at offset %lld is outside the vocabulary of %lld; text needs "
                      "a vocab_size of 256",
                      file->path, (long long)id, (long long)index, (long long)vocab_size);
    error_set(err, layout->is_signed ? "%s: id %lld" : "%s: id %llu", file->path, (long long)id);
    error_append(err,
                 " at index %lld is outside the vocabulary, 0 to %lld; tokenize with this model's "
                 "tokenizer, or raise vocab_size",
                 (long long)index, (long long)vocab_size - 1);
    return MOIETY_BAD_INPUT;
}

/* Reads rather than maps, so that a large corpus does not become resident. */
static moiety_status check_ids(const input_file *file, const integer_layout *layout,
                               int64_t vocab_size, checksum *sum, moiety_error *err)
{
    enum { READ_IDS = 64 * PIECE };
    unsigned char *stored = malloc((size_t)READ_IDS * (size_t)layout->size);
    moiety_status status = stored ? MOIETY_OK : FAIL_MEMORY(err);
    for (int64_t done = 0; !status && done < layout->count; done += PIECE) {
        const int64_t count = min_i64(PIECE, layout->count - done);
        if (done % READ_IDS == 0)
            status =
                input_read(file, layout->offset + done * layout->size, stored,
                           (size_t)(min_i64(READ_IDS, layout->count - done) * layout->size), err);
        if (status) break;
        int64_t wide[PIECE];
        int32_t ids[PIECE];
        integers_decode(wide, stored + done % READ_IDS * layout->size, count, layout);
        for (int64_t i = 0; !status && i < count; i++) {
            if ((uint64_t)wide[i] >= (uint64_t)vocab_size)
                status = refuse_id(file, layout, done + i, wide[i], vocab_size, err);
            ids[i] = (int32_t)wide[i];
        }
        if (!status) checksum_add(sum, ids, (size_t)count * sizeof *ids);
    }
    free(stored);
    return status;
}

static moiety_status map_file(token_stream *stream, const input_file *file, integer_layout layout,
                              moiety_error *err)
{
    void *mapped = mmap(NULL, (size_t)file->size, PROT_READ, MAP_SHARED, file->descriptor, 0);
    if (mapped == MAP_FAILED) return FAIL_IO(err, "map", file->path);
    madvise(mapped, (size_t)file->size, MADV_RANDOM);
    stream->files[stream->file_count++] =
        (stream_file){mapped, (size_t)file->size, layout, stream->length};
    stream->length += layout.count;
    stream->has_text |= layout.offset == 0;
    return MOIETY_OK;
}

moiety_status stream_open(token_stream *stream, const text_list *patterns, int64_t vocab_size,
                          tokenizer_kind kind, moiety_error *err)
{
    *stream = (token_stream){0};
    text_list paths = {0};
    moiety_status status = MOIETY_OK;
    for (size_t i = 0; !status && i < patterns->count; i++)
        status = glob_expand(patterns->items[i], &paths, err);
    checksum *sum = checksum_new();
    stream->files = calloc(paths.count + 1, sizeof *stream->files);
    if (!status && (!sum || !stream->files)) status = FAIL_MEMORY(err);

    for (size_t i = 0; !status && i < paths.count; i++) {
        input_file file;
        integer_layout layout = {0};
        status = input_open(&file, paths.items[i], err);
        if (!status) status = find_layout(&layout, &file, kind, err);
        if (!status) status = check_ids(&file, &layout, vocab_size, sum, err);
        if (!status && layout.count) status = map_file(stream, &file, layout, err);
        input_close(&file);
    }
    if (status)
        stream_close(stream);
    else
        stream->fingerprint = checksum_value(sum);
    checksum_free(sum);
    text_list_clear(&paths);
    return status;
}

void stream_close(token_stream *stream)
{
    for (size_t i = 0; stream->files && i < stream->file_count; i++)
        munmap(stream->files[i].mapped, stream->files[i].mapped_bytes);
    free(stream->files);
    *stream = (token_stream){0};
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
