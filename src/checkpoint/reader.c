/* Reading the tensors that reader_open found, a piece at a time. */
#include "checkpoint/reader.h"

#include "base/checksum.h"
#include "checkpoint/file_sum.h"

#include <stdlib.h>
#include <string.h>

enum { SPARE_HEAD = -1 };

enum { FINGERPRINT_BLOCK = 1024 }; /* elements; part of the format */
_Static_assert(SUMS_BLOCK % FINGERPRINT_BLOCK == 0, "shards must be cut between those blocks");

moiety_status cursor_init(tensor_cursor *c, const tensor_reader *r, moiety_error *err)
{
    *c = (tensor_cursor){.reader = r, .piece = malloc(sizeof(double) * CURSOR_PIECE + FILE_BLOCK)};
    return c->piece ? MOIETY_OK : FAIL_MEMORY(err);
}

void cursor_free(tensor_cursor *c)
{
    input_close(&c->file);
    free(c->piece);
}

/* Elements of a tensor of the catalog, or of SPARE_HEAD, as floats. */
static moiety_status read_piece(tensor_cursor *c, int64_t index, range elements, bool summed,
                                moiety_error *err)
{
    const tensor_reader *r = c->reader;
    if (r->whole) {
        flat_buffer_gather_to(r->whole, index, elements, 0, c->piece);
        return MOIETY_OK;
    }
    const tensor_source *source = index == SPARE_HEAD ? &r->spare_head : &r->sources[index];
    const int64_t size = (int64_t)dtype_size(source->type);
    const range bytes = {source->offset + elements.begin * size, elements.count * size};
    moiety_status status = input_turn_to(&c->file, r->files.items[source->file], err);
    if (!status)
        status = summed ? summed_read(&c->file, bytes, c->piece, &r->sums[source->file], err)
                        : input_read(&c->file, bytes.begin, c->piece, (size_t)bytes.count, err);
    if (!status) dtype_to_floats(c->piece, source->type, elements.count);
    return status;
}

moiety_status cursor_read(tensor_cursor *c, int64_t index, range elements, moiety_error *err)
{
    return read_piece(c, index, elements, false, err);
}

/* As docs/checkpoint-format.md defines a fingerprint. The spare head goes by the embedding's name.
 */
static moiety_status add_checksums(tensor_cursor *c, int64_t index, range part, uint64_t *total,
                                   moiety_error *err)
{
    const param_table *all = c->reader->param_table;
    const int64_t entry = index == SPARE_HEAD ? 0 : index;
    const tensor_name name = param_saved_name(all, entry);
    const int64_t blocks_before = (entry - params_saved_with(all, entry).begin) *
                                  ceil_div(param_size(&all->entries[entry]), FINGERPRINT_BLOCK);
    const uint64_t seed = checksum_of(name.text, strlen(name.text), 0) + (uint64_t)blocks_before;
    moiety_status status = MOIETY_OK;
    for (int64_t first = part.begin; !status && first < range_end(part); first += CURSOR_PIECE) {
        const int64_t count = min_i64(CURSOR_PIECE, range_end(part) - first);
        status = read_piece(c, index, (range){first, count}, false, err);
        for (int64_t at = 0; !status && at < count; at += FINGERPRINT_BLOCK) {
            const size_t bytes = (size_t)min_i64(FINGERPRINT_BLOCK, count - at) * sizeof(float);
            *total += checksum_of(c->piece + at, bytes,
                                  seed + (uint64_t)((first + at) / FINGERPRINT_BLOCK));
        }
    }
    return status;
}

/* transformers unties a head that differs from the embedding, whatever the config says. */
moiety_status cursor_check_head(tensor_cursor *c, range part, moiety_error *err)
{
    const tensor_reader *r = c->reader;
    if (!r->spare_head.found) return MOIETY_OK;
    uint64_t embedding = 0, head = 0;
    moiety_status status = add_checksums(c, 0, part, &embedding, err);
    if (!status) status = add_checksums(c, SPARE_HEAD, part, &head, err);
    if (status || embedding == head) return status;
    return REFUSE(err,
                  "%s: %s differs from the embedding, to which the config ties it; set "
                  "tie_word_embeddings to false",
                  r->files.items[r->spare_head.file],
                  role_name(r->param_table->spec.family, ROLE_HEAD));
}

/* A file's header is all before its first tensor. */
static moiety_status sum_headers(tensor_reader *r, moiety_error *err)
{
    int64_t *ends = calloc(r->files.count, sizeof *ends);
    if (!ends) return FAIL_MEMORY(err);
    for (const tensor_source *s = r->sources; s < r->sources + r->param_table->count; s++) {
        if (s->found) ends[s->file] = ends[s->file] ? min_i64(ends[s->file], s->offset) : s->offset;
    }
    input_file open = {0};
    moiety_status status = MOIETY_OK;
    for (size_t file = 0; !status && file < r->files.count; file++) {
        status = input_turn_to(&open, r->files.items[file], err);
        if (!status) status = summed_scan(&open, (range){0, ends[file]}, &r->sums[file], NULL, err);
    }
    input_close(&open);
    free(ends);
    return status;
}

moiety_status reader_start_sums(tensor_reader *r, bool headers, moiety_error *err)
{
    r->sums = calloc(r->files.count, sizeof *r->sums);
    if (!r->sums) return FAIL_MEMORY(err);
    return headers ? sum_headers(r, err) : MOIETY_OK;
}

moiety_status reader_load(const tensor_reader *r, const flat_buffer *into, moiety_error *err)
{
    device *dev = into->block.dev;
    tensor_cursor c;
    moiety_status status = cursor_init(&c, r, err);
    if (!status) status = cursor_check_head(&c, shard_plan_part(into->shard_plan, 0, OWNED), err);
    for (int64_t i = 0; !status && i < r->param_table->count; i++) {
        const range part = shard_plan_part(into->shard_plan, i, OWNED);
        float *to = flat_buffer_slice(into, i, OWNED).data;
        const bool summed = r->sums && r->sources[i].found &&
                            !bucket_is_tied_replica(bucket_with(into->shard_plan, i));
        if (!to && !summed) continue;
        for (int64_t done = 0; !status && done < part.count; done += CURSOR_PIECE) {
            const int64_t count = min_i64(CURSOR_PIECE, part.count - done);
            status = read_piece(&c, i, (range){part.begin + done, count}, summed, err);
            if (!status && to)
                dev->memory->upload(dev, to + done, c.piece, (size_t)count * sizeof(float));
        }
    }
    cursor_free(&c);
    return status;
}

moiety_status reader_fingerprint(const tensor_reader *r, int index, int parts,
                                 uint64_t *fingerprint, moiety_error *err)
{
    tensor_cursor c;
    moiety_status status = cursor_init(&c, r, err);
    *fingerprint = 0;
    for (int64_t i = 0; !status && i < r->param_table->count; i++) {
        const int64_t size = param_size(&r->param_table->entries[i]);
        const range blocks = range_part(ceil_div(size, FINGERPRINT_BLOCK), parts, index);
        const range part = {blocks.begin * FINGERPRINT_BLOCK, blocks.count * FINGERPRINT_BLOCK};
        status = add_checksums(&c, i, range_overlap(part, (range){0, size}), fingerprint, err);
    }
    cursor_free(&c);
    return status;
}
