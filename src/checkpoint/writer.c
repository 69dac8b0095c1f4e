/* Writing stores as safetensors files.
 *
 * File i is written by rank i % ranks, and as many files as there are ranks are under way at once.
 * In each turn, every writer collects the next piece of its file from the owners, and writes it. A
 * writer that has failed goes on receiving, so that nobody waits for it. */
#include "checkpoint/writer.h"

#include "base/checksum.h"
#include "checkpoint/reader.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { PIECE = 1 << 19 }; /* elements */

typedef struct {
    const store *from;
    range tensors; /* of the catalog */
    char name[128];
    int64_t next,
        next_element; /* the first tensor, and element of it, that has not been collected */
} tensor_file;

typedef struct {
    const char *folder;
    const placement *placement;
    tensor_file *files; /* set after set */
    int64_t file_count, files_in_a_set;
    uint64_t *checksums;
    float *piece;
} writing;

/* A tensor is never split, so one that is too large has a file to itself. */
static range tensors_from(const catalog *c, int64_t first, int64_t file_bytes)
{
    int64_t end = first + 1, size = entry_size(&c->entries[first]);
    for (; end < c->count; end++) {
        size += entry_size(&c->entries[end]);
        if (size * (int64_t)sizeof(float) > file_bytes) break;
    }
    return (range){first, end - first};
}

static moiety_status list_files(writing *w, const tensor_set *sets, int set_count,
                                int64_t file_bytes, moiety_error *err)
{
    const catalog *c = w->placement->catalog;
    int count = 1;
    for (range r = tensors_from(c, 0, file_bytes); range_end(r) < c->count; count++)
        r = tensors_from(c, range_end(r), file_bytes);
    w->files_in_a_set = count;
    w->file_count = (int64_t)count * set_count;
    w->files = calloc((size_t)w->file_count, sizeof *w->files);
    w->checksums = calloc((size_t)w->file_count, sizeof *w->checksums);
    w->piece = malloc(PIECE * sizeof *w->piece);
    if (!w->files || !w->checksums || !w->piece) return FAIL_MEMORY(err);

    for (int i = 0; i < w->file_count; i++) {
        tensor_file *f = &w->files[i];
        const tensor_set *set = &sets[i / count];
        const int64_t first = i % count ? range_end(f[-1].tensors) : 0;
        *f = (tensor_file){set->from, tensors_from(c, first, file_bytes), .next = first};
        if (count == 1)
            snprintf(f->name, sizeof f->name, "%s.safetensors", set->stem);
        else
            snprintf(f->name, sizeof f->name, "%s-%05d-of-%05d.safetensors", set->stem,
                     i % count + 1, count);
    }
    return MOIETY_OK;
}

/* The rank that supplies a file's next elements, and how many of them. */
static int supplier(const tensor_file *f, int writer, int64_t *count)
{
    const placement *p = f->from->placement;
    const bucket *b = bucket_with(p, f->next);
    *count = entry_size(&p->catalog->entries[f->next]) - f->next_element;
    if (f->from->kept == WHOLE && group_index(b->savers, writer) >= 0) return writer;
    const int64_t element = p->places[f->next].at + f->next_element;
    const int owner = shard_with(b->size, b->savers, element);
    *count = min_i64(*count, range_end(shard_of(b->size, b->savers, owner)) - element);
    return group_rank(b->savers, owner);
}

/* Lists this rank's part in moving a file's next piece to its writer. Returns the piece's length.
 */
static int64_t collect_piece(tensor_file *f, int writer, float *piece)
{
    const mesh *m = &f->from->placement->mesh;
    device *dev = f->from->block.dev;
    int64_t filled = 0;
    while (filled < PIECE && f->next < range_end(f->tensors)) {
        int64_t count;
        const int source = supplier(f, writer, &count);
        count = min_i64(count, PIECE - filled);
        const size_t bytes = (size_t)count * sizeof *piece;
        if (source == m->rank) {
            const slice mine = store_slice(f->from, f->next, f->from->kept);
            const float *data = mine.data + (f->next_element - mine.begin);
            if (writer == m->rank)
                dev->memory->download(dev, piece + filled, data, bytes);
            else
                comm_send(m->world, writer, data, bytes);
        } else if (writer == m->rank) {
            comm_receive(m->world, source, piece + filled, bytes);
        }
        filled += count;
        f->next_element += count;
        if (f->next_element < entry_size(&f->from->placement->catalog->entries[f->next])) continue;
        f->next++;
        f->next_element = 0;
    }
    return filled;
}

static moiety_status start_file(const writing *w, const tensor_file *f, output_file *out,
                                checksum *sum, moiety_error *err)
{
    const catalog *c = w->placement->catalog;
    safetensors_header header = {0};
    moiety_status status = output_create(out, path_join(w->folder, f->name).text, err);
    for (int64_t i = f->tensors.begin; !status && i < range_end(f->tensors); i++)
        status =
            safetensors_add(&header, catalog_name(c, i).text, entry_shape(&c->entries[i]), err);
    char *bytes = NULL;
    size_t size = 0;
    if (!status) status = safetensors_encode(&header, &bytes, &size, err);
    if (!status) status = output_write(out, bytes, size, err);
    if (!status) checksum_add(sum, bytes, size);
    free(bytes);
    json_decref(header.entries);
    return status;
}

/* Rank i writes file `wave.begin + i`. */
static moiety_status write_wave(writing *w, range wave, moiety_error *err)
{
    const mesh *m = &w->placement->mesh;
    const bool writes = m->rank < wave.count;
    output_file out = {0};
    checksum *sum = checksum_new();
    moiety_status status = sum ? MOIETY_OK : FAIL_MEMORY(err);
    if (!status && writes) status = start_file(w, &w->files[wave.begin + m->rank], &out, sum, err);

    for (bool more = true; more && !comm_lost(m->world);) {
        size_t bytes = 0;
        more = false;
        for (int writer = 0; writer < wave.count; writer++) {
            const int64_t count = collect_piece(&w->files[wave.begin + writer], writer, w->piece);
            if (writer == m->rank) bytes = (size_t)count * sizeof *w->piece;
            more = more || count > 0;
        }
        comm_complete(m->world, "the gathering of a checkpoint's files");
        if (status || bytes == 0) continue;
        checksum_add(sum, w->piece, bytes);
        status = output_write(&out, w->piece, bytes, err);
    }
    status = output_close(&out, status, err);
    if (!status && writes) w->checksums[wave.begin + m->rank] = checksum_value(sum);
    checksum_free(sum);
    return moiety_comm_agree(m->world, status, err);
}

static moiety_status write_index(const writing *w, const char *stem, const tensor_file *files,
                                 moiety_error *err)
{
    const catalog *c = w->placement->catalog;
    const size_t subfolder = strchr(stem, '/') ? (size_t)(strrchr(stem, '/') + 1 - stem) : 0;
    json_t *weight_map = json_object();
    moiety_status status = MOIETY_OK;
    for (const tensor_file *f = files; f < files + w->files_in_a_set; f++) {
        for (int64_t i = f->tensors.begin; i < range_end(f->tensors); i++)
            json_put(weight_map, catalog_name(c, i).text, json_string(f->name + subfolder), &status,
                     err);
    }
    const json_int_t bytes =
        (json_int_t)count_parameters(&c->spec, false) * (json_int_t)sizeof(float);
    json_t *index =
        json_pack("{s:{s:I}, s:o}", "metadata", "total_size", bytes, "weight_map", weight_map);
    char *path = text_format("%s.safetensors.index.json", path_join(w->folder, stem).text);
    if (!status) status = index && path ? json_write_file(index, path, err) : FAIL_MEMORY(err);
    free(path);
    json_decref(index);
    return status;
}

static moiety_status write_all(writing *w, const tensor_set *sets, json_t *checksums,
                               moiety_error *err)
{
    const mesh *m = &w->placement->mesh;
    const int ranks = moiety_comm_size(m->world);
    moiety_status status = MOIETY_OK;
    for (int64_t first = 0; !status && first < w->file_count; first += ranks)
        status = write_wave(w, (range){first, min_i64(ranks, w->file_count - first)}, err);
    if (status) return status;

    comm_sum(m->world, w->checksums, (size_t)w->file_count * sizeof *w->checksums,
             "the gathering of a checkpoint's checksums");
    for (int64_t i = 0; i < w->file_count; i++) {
        json_put(checksums, w->files[i].name, json_string(checksum_text(w->checksums[i]).text),
                 &status, err);
        if (!status && m->rank == 0 && w->files_in_a_set > 1 && i % w->files_in_a_set == 0)
            status = write_index(w, sets[i / w->files_in_a_set].stem, &w->files[i], err);
    }
    return moiety_comm_agree(m->world, status, err);
}

moiety_status write_tensors(const char *folder, const tensor_set *sets, int set_count,
                            int64_t file_bytes, json_t *checksums, moiety_error *err)
{
    writing w = {folder, sets->from->placement};
    const moiety_status listed = list_files(&w, sets, set_count, file_bytes, err);
    moiety_status status = moiety_comm_agree(w.placement->mesh.world, listed, err);
    if (!status && !listed) status = write_all(&w, sets, checksums, err);
    free(w.files);
    free(w.checksums);
    free(w.piece);
    return status;
}
