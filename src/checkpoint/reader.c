/* Reading the tensors that reader_open found, a piece at a time. */
#include "checkpoint/reader.h"

#include "base/checksum.h"
#include "base/integer.h"

#include <stdlib.h>

enum { PIECE = 1 << 18 }; /* elements */

/* Keeps the last file open, since neighbouring tensors mostly share one. */
typedef struct {
    const tensor_reader *reader;
    input_file file;
    size_t file_number;
    float *piece;
} cursor;

static moiety_status cursor_init(cursor *c, const tensor_reader *r, moiety_error *err)
{
    *c = (cursor){.reader = r, .piece = malloc(sizeof(float) * 2 * PIECE)};
    return c->piece ? MOIETY_OK : FAIL_MEMORY(err);
}

static void cursor_free(cursor *c)
{
    input_close(&c->file);
    free(c->piece);
}

static moiety_status read_piece(cursor *c, const tensor_source *source, int64_t first,
                                int64_t count, moiety_error *err)
{
    if (!c->file.path || c->file_number != source->file) {
        input_close(&c->file);
        c->file_number = source->file;
        const moiety_status status =
            input_open(&c->file, c->reader->files.items[source->file], err);
        if (status) return status;
    }
    const int64_t offset = source->offset + first * (int64_t)number_size(source->type);
    return safetensors_read(&c->file, offset, source->type, count, c->piece, err);
}

static moiety_status add_to_checksum(cursor *c, const tensor_source *source, int64_t size,
                                     checksum *sum, moiety_error *err)
{
    moiety_status status = MOIETY_OK;
    for (int64_t done = 0; !status && done < size; done += PIECE) {
        const int64_t count = min_i64(PIECE, size - done);
        status = read_piece(c, source, done, count, err);
        if (!status) checksum_add(sum, c->piece, (size_t)count * sizeof(float));
    }
    return status;
}

/* transformers unties a head that differs from the embedding, whatever the config says. */
static moiety_status check_spare_head(cursor *c, moiety_error *err)
{
    const tensor_reader *r = c->reader;
    const int64_t size = entry_size(&r->catalog->entries[0]);
    checksum *embedding = checksum_new(), *head = checksum_new();
    moiety_status status = embedding && head ? MOIETY_OK : FAIL_MEMORY(err);
    if (!status) status = add_to_checksum(c, &r->sources[0], size, embedding, err);
    if (!status) status = add_to_checksum(c, &r->spare_head, size, head, err);
    if (!status && checksum_value(embedding) != checksum_value(head))
        status =
            REFUSE(err,
                   "%s: %s differs from the embedding, to which the config ties it; set "
                   "tie_word_embeddings to false",
                   r->files.items[r->spare_head.file], r->catalog->spec.family->names[ROLE_HEAD]);
    checksum_free(embedding);
    checksum_free(head);
    return status;
}

moiety_status reader_load(const tensor_reader *r, const store *into, moiety_error *err)
{
    device *dev = into->block.dev;
    cursor c;
    moiety_status status = cursor_init(&c, r, err);
    if (!status && r->spare_head.found && into->slices[0].count) status = check_spare_head(&c, err);
    for (int64_t i = 0; !status && i < r->catalog->count; i++) {
        const slice part = into->slices[i];
        for (int64_t done = 0; !status && done < part.count; done += PIECE) {
            const int64_t count = min_i64(PIECE, part.count - done);
            status = read_piece(&c, &r->sources[i], part.begin + done, count, err);
            if (!status)
                dev->memory->upload(dev, part.data + done, c.piece, (size_t)count * sizeof(float));
        }
    }
    cursor_free(&c);
    return status;
}

moiety_status reader_fingerprint(const tensor_reader *r, uint64_t *fingerprint, moiety_error *err)
{
    cursor c;
    checksum *sum = checksum_new();
    moiety_status status = cursor_init(&c, r, err);
    if (!status && !sum) status = FAIL_MEMORY(err);
    for (int64_t i = 0; !status && i < r->catalog->count; i++)
        status = add_to_checksum(&c, &r->sources[i], entry_size(&r->catalog->entries[i]), sum, err);
    if (!status) *fingerprint = checksum_value(sum);
    checksum_free(sum);
    cursor_free(&c);
    return status;
}
