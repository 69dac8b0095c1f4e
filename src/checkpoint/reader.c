/* Reading the tensors that reader_open found, a piece at a time. */
#include "checkpoint/reader.h"

#include "base/checksum.h"
#include "checkpoint/file_sum.h"

#include <stdlib.h>
#include <string.h>

enum { DUPLICATE_HEAD = -1 };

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

static const tensor_source *source_of(const tensor_reader *r, int64_t index)
{
    return index == DUPLICATE_HEAD ? &r->duplicate_head : &r->sources[index];
}

/* Returns the dtype that read_raw gives. */
static dtype raw_type(const tensor_reader *r, int64_t index)
{
    return r->whole ? r->whole->plan->params->entries[index].type : source_of(r, index)->type;
}

/* Reads elements of an entry, or of DUPLICATE_HEAD, into the cursor's piece without converting
 * them. */
static moiety_status read_raw(tensor_cursor *c, int64_t index, range elements, bool summed,
                              moiety_error *err)
{
    const tensor_reader *r = c->reader;
    if (r->whole) {
        flat_buffer_gather_to(r->whole, index, elements, 0, c->piece);
        return MOIETY_OK;
    }
    const tensor_source *source = source_of(r, index);
    const int64_t size = (int64_t)dtype_size(source->type);
    const range bytes = {source->offset + elements.begin * size, elements.count * size};
    const moiety_status status = input_turn_to(&c->file, r->files.items[source->file], err);
    if (status) return status;
    return summed ? summed_read(&c->file, bytes, c->piece, &r->sums[source->file], err)
                  : input_read(&c->file, bytes.begin, c->piece, (size_t)bytes.count, err);
}

moiety_status cursor_read(tensor_cursor *c, int64_t index, range elements, moiety_error *err)
{
    const moiety_status status = read_raw(c, index, elements, false, err);
    if (!status) dtype_to_floats(c->piece, raw_type(c->reader, index), elements.count);
    return status;
}

/* As docs/checkpoint-format.md defines a fingerprint. The duplicate head goes by the embedding's
 * name.
 */
static moiety_status add_checksums(tensor_cursor *c, int64_t index, range part, uint64_t *total,
                                   moiety_error *err)
{
    const param_table *all = c->reader->params;
    const int64_t entry = index == DUPLICATE_HEAD ? all->tied_embedding : index;
    const tensor_name name = param_saved_name(all, entry);
    const int64_t blocks_before = (entry - params_saved_with(all, entry).begin) *
                                  ceil_div(param_size(&all->entries[entry]), FINGERPRINT_BLOCK);
    const uint64_t seed = checksum_of(name.text, strlen(name.text), 0) + (uint64_t)blocks_before;
    moiety_status status = MOIETY_OK;
    for (int64_t first = part.begin; !status && first < range_end(part); first += CURSOR_PIECE) {
        const int64_t count = min_i64(CURSOR_PIECE, range_end(part) - first);
        status = cursor_read(c, index, (range){first, count}, err);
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
    if (!r->duplicate_head.found) return MOIETY_OK;
    uint64_t embedding = 0, head = 0;
    moiety_status status = add_checksums(c, r->params->tied_embedding, part, &embedding, err);
    if (!status) status = add_checksums(c, DUPLICATE_HEAD, part, &head, err);
    if (status || embedding == head) return status;
    return REFUSE(err,
                  "%s: %s differs from the embedding, to which the config ties it; set "
                  "tie_word_embeddings to false",
                  r->files.items[r->duplicate_head.file],
                  task_of(&r->params->spec)->tied_head_name);
}

/* A file's header is all before its first tensor. */
static moiety_status sum_headers(tensor_reader *r, moiety_error *err)
{
    int64_t *ends = calloc(r->files.count, sizeof *ends);
    if (!ends) return FAIL_MEMORY(err);
    for (const tensor_source *s = r->sources; s < r->sources + r->params->count; s++) {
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

static moiety_status load_shard(tensor_cursor *c, const flat_buffer *into, int64_t index,
                                moiety_error *err)
{
    const tensor_reader *r = c->reader;
    const param_info *param = &r->params->entries[index];
    const range owned = shard_plan_elements(into->plan, index, OWNED);
    char *to = flat_buffer_slice(into, index, OWNED).data;
    const bool summed =
        r->sums && r->sources[index].found && !bucket_is_tied_replica(bucket_of(into->plan, index));
    if (!to && !summed) return MOIETY_OK;
    if (to && param->saved_type != DTYPE_F32 && param->saved_type != reader_stored_type(r, index))
        return REFUSE(
            err, "the dtype of %s changed while the model was being opened; run the command again",
            param_saved_name(r->params, index).text);

    device *dev = into->memory.dev;
    moiety_status status = MOIETY_OK;
    for (int64_t done = 0; !status && done < owned.count; done += CURSOR_PIECE) {
        const int64_t count = min_i64(CURSOR_PIECE, owned.count - done);
        status = read_raw(c, index, (range){owned.begin + done, count}, summed, err);
        if (status || !to) continue;
        if (param->type == DTYPE_F32) dtype_to_floats(c->piece, raw_type(r, index), count);
        dev->memory->upload(dev, to + dtype_bytes(param->type, done), c->piece,
                            dtype_bytes(param->type, count));
    }
    return status;
}

moiety_status reader_load(const tensor_reader *r, const flat_buffer *into, moiety_error *err)
{
    const int64_t tied = r->params->tied_embedding;
    tensor_cursor c;
    moiety_status status = cursor_init(&c, r, err);
    if (!status && tied >= 0)
        status = cursor_check_head(&c, shard_plan_elements(into->plan, tied, OWNED), err);
    for (int64_t i = 0; !status && i < r->params->count; i++) status = load_shard(&c, into, i, err);
    cursor_free(&c);
    return status;
}

moiety_status reader_fingerprint(const tensor_reader *r, int index, int parts,
                                 uint64_t *fingerprint, moiety_error *err)
{
    tensor_cursor c;
    moiety_status status = cursor_init(&c, r, err);
    *fingerprint = 0;
    for (int64_t i = 0; !status && i < r->params->count; i++) {
        const int64_t size = param_size(&r->params->entries[i]);
        const range blocks = range_part(ceil_div(size, FINGERPRINT_BLOCK), parts, index);
        const range part = {blocks.begin * FINGERPRINT_BLOCK, blocks.count * FINGERPRINT_BLOCK};
        status = add_checksums(&c, i, range_overlap(part, (range){0, size}), fingerprint, err);
    }
    cursor_free(&c);
    return status;
}
