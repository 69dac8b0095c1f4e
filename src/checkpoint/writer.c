/* Writing a store as safetensors files. */
#include "checkpoint/writer.h"

#include "base/checksum.h"
#include "base/integer.h"
#include "checkpoint/reader.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { PIECE = 1 << 18 }; /* elements */

/* The catalog's entries from `first` up to `end`. */
typedef struct {
    int64_t first, end;
    char name[128];
} shard;

/* A tensor is never split, so one that is too large has a shard to itself. */
static int64_t shard_end(const catalog *c, int64_t first, int64_t shard_bytes)
{
    int64_t end = first + 1, size = entry_size(&c->entries[first]);
    for (; end < c->count; end++) {
        size += entry_size(&c->entries[end]);
        if (size * (int64_t)sizeof(float) > shard_bytes) break;
    }
    return end;
}

static moiety_status write_header(output_file *file, const catalog *c, const shard *s,
                                  checksum *sum, moiety_error *err)
{
    safetensors_header header = {0};
    moiety_status status = MOIETY_OK;
    for (int64_t i = s->first; !status && i < s->end; i++)
        status =
            safetensors_add(&header, catalog_name(c, i).text, entry_shape(&c->entries[i]), err);
    char *bytes = NULL;
    size_t size = 0;
    if (!status) status = safetensors_encode(&header, &bytes, &size, err);
    if (!status) status = output_write(file, bytes, size, err);
    if (!status) checksum_add(sum, bytes, size);
    free(bytes);
    json_decref(header.entries);
    return status;
}

static moiety_status write_shard(const char *folder, const catalog *c, const store *from,
                                 const shard *s, json_t *checksums, moiety_error *err)
{
    device *dev = from->block.dev;
    output_file file = {0};
    checksum *sum = checksum_new();
    float *piece = malloc(PIECE * sizeof *piece);
    moiety_status status = sum && piece ? MOIETY_OK : FAIL_MEMORY(err);
    if (!status) status = output_create(&file, path_join(folder, s->name).text, err);
    if (!status) status = write_header(&file, c, s, sum, err);
    for (int64_t i = s->first; !status && i < s->end; i++) {
        const slice whole = from->slices[i];
        for (int64_t done = 0; !status && done < whole.count; done += PIECE) {
            const size_t bytes = (size_t)min_i64(PIECE, whole.count - done) * sizeof *piece;
            dev->memory->download(dev, piece, whole.data + done, bytes);
            checksum_add(sum, piece, bytes);
            status = output_write(&file, piece, bytes, err);
        }
    }
    status = output_close(&file, status, err);
    if (!status)
        json_put(checksums, s->name, json_string(checksum_text(checksum_value(sum)).text), &status,
                 err);
    free(piece);
    checksum_free(sum);
    return status;
}

static moiety_status write_index(const char *folder, const char *stem, const catalog *c,
                                 json_t *weight_map, moiety_error *err)
{
    const json_int_t bytes =
        (json_int_t)count_parameters(&c->spec, false) * (json_int_t)sizeof(float);
    json_t *index =
        json_pack("{s:{s:I}, s:O}", "metadata", "total_size", bytes, "weight_map", weight_map);
    char *path = text_format("%s.safetensors.index.json", path_join(folder, stem).text);
    const moiety_status status =
        index && path ? json_write_file(index, path, err) : FAIL_MEMORY(err);
    free(path);
    json_decref(index);
    return status;
}

moiety_status write_tensors(const char *folder, const char *stem, const catalog *c,
                            const store *from, int64_t shard_bytes, json_t *checksums,
                            moiety_error *err)
{
    int count = 0;
    for (int64_t first = 0; first < c->count; first = shard_end(c, first, shard_bytes)) count++;
    const size_t subfolder = strchr(stem, '/') ? (size_t)(strrchr(stem, '/') + 1 - stem) : 0;

    json_t *weight_map = json_object();
    moiety_status status = MOIETY_OK;
    shard s = {0};
    for (int number = 1; !status && number <= count; number++) {
        s.first = s.end;
        s.end = shard_end(c, s.first, shard_bytes);
        if (count == 1)
            snprintf(s.name, sizeof s.name, "%s.safetensors", stem);
        else
            snprintf(s.name, sizeof s.name, "%s-%05d-of-%05d.safetensors", stem, number, count);
        status = write_shard(folder, c, from, &s, checksums, err);
        for (int64_t i = s.first; i < s.end; i++)
            json_put(weight_map, catalog_name(c, i).text, json_string(s.name + subfolder), &status,
                     err);
    }
    if (!status && count > 1) status = write_index(folder, stem, c, weight_map, err);
    json_decref(weight_map);
    return status;
}
