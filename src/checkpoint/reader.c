/* Reading the tensors that reader_open found, one chunk at a time. */
#include "checkpoint/reader.h"

#include "base/checksum.h"
#include "checkpoint/file_checksum.h"
#include "checkpoint/new_tokens.h"

#include <stdlib.h>
#include <string.h>

enum { DUPLICATE_HEAD = -1 };

enum { FINGERPRINT_BLOCK = 1024 }; /* in elements; fixed by the checkpoint format */
_Static_assert(SUMS_BLOCK % FINGERPRINT_BLOCK == 0,
               "shard boundaries must fall on fingerprint block boundaries");

moiety_status cursor_init(tensor_cursor *c, const tensor_reader *r, moiety_error *err)
{
    *c = (tensor_cursor){.reader = r,
                         .chunk = malloc(sizeof(double) * CURSOR_CHUNK + CHECKSUM_BLOCK)};
    return c->chunk ? MOIETY_OK : FAIL_MEMORY(err);
}

void cursor_free(tensor_cursor *c)
{
    input_close(&c->file);
    free(c->chunk);
}

static const tensor_source *source_of(const tensor_reader *r, int64_t index)
{
    return index == DUPLICATE_HEAD ? &r->duplicate_head : &r->sources[index];
}

/* Returns the dtype of the elements that read_raw returns. */
static dtype raw_type(const tensor_reader *r, int64_t index)
{
    return r->buffer ? r->buffer->plan->params->entries[index].type : source_of(r, index)->type;
}

/* Reads elements of an entry, or of DUPLICATE_HEAD, into the cursor's chunk without converting
 * them. */
static moiety_status read_raw(tensor_cursor *c, int64_t index, range elements, bool checksummed,
                              moiety_error *err)
{
    const tensor_reader *r = c->reader;
    if (r->buffer) {
        flat_buffer_gather_to(r->buffer, index, elements, 0, c->chunk);
        return MOIETY_OK;
    }
    const tensor_source *source = source_of(r, index);
    const int64_t size = (int64_t)dtype_size(source->type);
    const range bytes = {source->offset + elements.begin * size, elements.count * size};
    const moiety_status status = input_switch_to(&c->file, r->files.items[source->file], err);
    if (status) return status;
    return checksummed ? checksum_read(&c->file, bytes, c->chunk, &r->checksums[source->file], err)
                       : input_read(&c->file, bytes.begin, c->chunk, (size_t)bytes.count, err);
}

moiety_status cursor_read(tensor_cursor *c, int64_t index, range elements, moiety_error *err)
{
    const moiety_status status = read_raw(c, index, elements, false, err);
    if (!status) dtype_to_floats(c->chunk, raw_type(c->reader, index), elements.count);
    return status;
}

/* Adds the fingerprint of some elements to `*total`, as docs/checkpoint-format.md defines it. The
 * duplicate head is hashed under the embedding's name. */
static moiety_status add_fingerprint(tensor_cursor *c, int64_t index, range elements,
                                     uint64_t *total, moiety_error *err)
{
    const param_table *params = c->reader->params;
    const int64_t entry = index == DUPLICATE_HEAD ? params->tied_embedding : index;
    const tensor_name name = param_saved_name(params, entry);
    const int64_t blocks_before = (entry - params_saved_with(params, entry).begin) *
                                  ceil_div(param_size(&params->entries[entry]), FINGERPRINT_BLOCK);
    const uint64_t seed = checksum_of(name.text, strlen(name.text), 0) + (uint64_t)blocks_before;
    elements = range_overlap(elements, (range){0, reader_stored_size(c->reader, entry)});
    moiety_status status = MOIETY_OK;
    for (int64_t first = elements.begin; !status && first < range_end(elements);
         first += CURSOR_CHUNK) {
        const int64_t count = min_i64(CURSOR_CHUNK, range_end(elements) - first);
        status = cursor_read(c, index, (range){first, count}, err);
        for (int64_t at = 0; !status && at < count; at += FINGERPRINT_BLOCK) {
            const size_t bytes = (size_t)min_i64(FINGERPRINT_BLOCK, count - at) * sizeof(float);
            *total += checksum_of(c->chunk + at, bytes,
                                  seed + (uint64_t)((first + at) / FINGERPRINT_BLOCK));
        }
    }
    return status;
}

/* transformers unties a head that differs from the embedding, even if the config ties them. */
moiety_status cursor_check_head(tensor_cursor *c, range elements, moiety_error *err)
{
    const tensor_reader *r = c->reader;
    if (!r->duplicate_head.found) return MOIETY_OK;
    uint64_t embedding = 0, head = 0;
    moiety_status status = add_fingerprint(c, r->params->tied_embedding, elements, &embedding, err);
    if (!status) status = add_fingerprint(c, DUPLICATE_HEAD, elements, &head, err);
    if (status || embedding == head) return status;
    return REFUSE(err,
                  "%s: %s differs from the embedding, to which the config ties it; set "
                  "tie_word_embeddings to false",
                  r->files.items[r->duplicate_head.file],
                  task_of(&r->params->spec)->tied_head_name);
}

/* Adds the checksums of the files' headers. A header is everything before the file's first
 * tensor. */
static moiety_status checksum_headers(tensor_reader *r, moiety_error *err)
{
    int64_t *ends = calloc(r->files.count, sizeof *ends);
    if (!ends) return FAIL_MEMORY(err);
    for (const tensor_source *s = r->sources; s < r->sources + r->params->count; s++) {
        if (s->found) ends[s->file] = ends[s->file] ? min_i64(ends[s->file], s->offset) : s->offset;
    }
    input_file open_file = {0};
    moiety_status status = MOIETY_OK;
    for (size_t file = 0; !status && file < r->files.count; file++) {
        status = input_switch_to(&open_file, r->files.items[file], err);
        if (!status)
            status =
                checksum_scan(&open_file, (range){0, ends[file]}, &r->checksums[file], NULL, err);
    }
    input_close(&open_file);
    free(ends);
    return status;
}

moiety_status reader_start_checksums(tensor_reader *r, bool headers, moiety_error *err)
{
    r->checksums = calloc(r->files.count, sizeof *r->checksums);
    if (!r->checksums) return FAIL_MEMORY(err);
    return headers ? checksum_headers(r, err) : MOIETY_OK;
}

static moiety_status load_shard(tensor_cursor *c, const flat_buffer *into, int64_t index,
                                moiety_error *err)
{
    const tensor_reader *r = c->reader;
    const param_info *param = &r->params->entries[index];
    const range owned = range_overlap(shard_plan_elements(into->plan, index, OWNED),
                                      (range){0, reader_stored_size(r, index)});
    char *to = flat_buffer_slice(into, index, OWNED).data;
    const bool checksummed = r->checksums && r->sources[index].found &&
                             !bucket_is_tied_replica(bucket_of(into->plan, index));
    if (!to && !checksummed) return MOIETY_OK;
    if (to && param->saved_type != DTYPE_F32 && param->saved_type != reader_stored_type(r, index))
        return REFUSE(
            err, "the dtype of %s changed while the model was being opened; run the command again",
            param_saved_name(r->params, index).text);

    device *dev = into->memory.dev;
    moiety_status status = MOIETY_OK;
    for (int64_t done = 0; !status && done < owned.count; done += CURSOR_CHUNK) {
        const int64_t count = min_i64(CURSOR_CHUNK, owned.count - done);
        status = read_raw(c, index, (range){owned.begin + done, count}, checksummed, err);
        if (status || !to) continue;
        if (param->type == DTYPE_F32) dtype_to_floats(c->chunk, raw_type(r, index), count);
        dev->memory->upload(dev, to + dtype_bytes(param->type, done), c->chunk,
                            dtype_bytes(param->type, count));
    }
    return status ? status : load_new_rows(c, into, index, err);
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
        status = add_fingerprint(&c, i, range_overlap(part, (range){0, size}), fingerprint, err);
    }
    cursor_free(&c);
    return status;
}
