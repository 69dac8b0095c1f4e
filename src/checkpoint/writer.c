/* Writing sets of tensors as safetensors files.
 *
 * Files are written in waves, and in a wave each rank writes one file. In each round of a wave,
 * every rank gathers the next chunk of its file from the ranks that own the shards, and writes it.
 * A rank whose write has failed keeps receiving, so that no other rank blocks. Files are synced
 * only after many waves, so that the disk writes the earlier files while the later ones are
 * gathered. */
#include "checkpoint/writer.h"

#include "base/folder.h"
#include "base/transpose.h"
#include "checkpoint/manifest.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_ELEMENT_BYTES = 8, ROUNDS_BEFORE_WRITEBACK = 8, WAVES_BEFORE_SYNC = 32 };

/* A file that has to be written, and the position up to which it has been gathered. */
typedef struct {
    tensor_file *file;
    int64_t tensor;
    stored_tensor stored; /* describes `tensor`, but has no name */
    range bytes_left;     /* the bytes of `tensor` that are not gathered yet */
} pending_file;

typedef struct {
    moiety_comm *world;
    const char *folder;
    tensor_file_list files;
    pending_file *pending;    /* file i is written by rank i % ranks */
    file_checksum *checksums; /* one for each pending file */
    int64_t pending_count;
    char *chunk;
    char *matrix;       /* one matrix of the transposed tensor that this rank is writing, if any */
    snapshot *snapshot; /* if set, the files go here instead of to disk */
} writer;

static pending_file at_tensor(tensor_file *f, int64_t index)
{
    tensor_name name;
    stored_tensor t =
        index < f->set->count ? f->set->describe(f->set, index, &name) : (stored_tensor){0};
    t.name = NULL;
    return (pending_file){f, index, t, {0, t.bytes}};
}

static int64_t largest_transposed_matrix(const tensor_set *sets, int set_count)
{
    int64_t bytes = 0;
    for (const tensor_set *set = sets; set < sets + set_count; set++) {
        for (int64_t i = 0; i < set->count; i++) {
            tensor_name name;
            const stored_tensor t = set->describe(set, i, &name);
            if (t.transposed && t.bytes) bytes = max_i64(bytes, t.bytes / t.shape.length[0]);
        }
    }
    return bytes;
}

static moiety_status prepare(writer *w, const tensor_set *sets, int set_count, int64_t shard_bytes,
                             moiety_error *err)
{
    moiety_status status = MOIETY_OK;
    for (int i = 0; !status && i < set_count; i++)
        status = tensor_files_add(&w->files, &sets[i], shard_bytes, err);
    w->pending = calloc((size_t)w->files.count + 1, sizeof *w->pending);
    w->checksums = calloc((size_t)w->files.count + 1, sizeof *w->checksums);
    w->chunk = malloc(WRITER_CHUNK);
    w->matrix = malloc((size_t)largest_transposed_matrix(sets, set_count) + 1);
    return status || (w->pending && w->checksums && w->chunk && w->matrix) ? status
                                                                           : FAIL_MEMORY(err);
}

static void list_pending(writer *w)
{
    for (tensor_file *f = w->files.at; f < w->files.at + w->files.count; f++) {
        if (!f->is_linked) w->pending[w->pending_count++] = at_tensor(f, f->tensors.begin);
    }
}

static moiety_status reserve_snapshot(writer *w, snapshot *s, moiety_error *err)
{
    int64_t files = 0, bytes = 0;
    for (int64_t i = moiety_comm_rank(w->world); i < w->pending_count;
         i += moiety_comm_size(w->world)) {
        files++;
        bytes += tensor_file_max_bytes(w->pending[i].file);
    }
    const moiety_status status = snapshot_reserve(s, w->world, files, bytes, err);
    if (s->taken) w->snapshot = s;
    return status;
}

/* Runs on rank 0. It creates the folders or, for a snapshot, lists the files that other ranks will
 * write. */
static moiety_status prepare_folders(const writer *w, moiety_error *err)
{
    moiety_status status = MOIETY_OK;
    for (int64_t i = 0; !status && i < w->pending_count; i++) {
        const tensor_file *f = w->pending[i].file;
        if (w->snapshot && i % moiety_comm_size(w->world))
            status = text_list_add(&w->snapshot->other_ranks_files, err, "%s", f->name);
        if (!w->snapshot && f->number == 1)
            status = folder_make(path_parent(path_join(w->folder, f->name).text).text, err);
    }
    return status;
}

static bool is_gathered(const pending_file *p)
{
    return p->tensor == range_end(p->file->tensors);
}

/* Gathers a matrix of a transposed tensor, in its source's order, into `w->matrix` on `rank`. */
static moiety_status gather_matrix(const writer *w, const pending_file *p, range bytes, int rank,
                                   moiety_error *err)
{
    const tensor_set *set = p->file->set;
    moiety_status status = MOIETY_OK;
    for (int64_t done = 0; done < bytes.count && (w->world || !status); done += WRITER_CHUNK) {
        const range next = {bytes.begin + done, min_i64(WRITER_CHUNK, bytes.count - done)};
        const moiety_status gathered =
            set->gather(set, p->tensor, next, rank, w->matrix + done, status ? NULL : err);
        if (!status) status = gathered;
        comm_complete(w->world, GATHER_DESCRIPTION);
    }
    return status;
}

/* A file's bytes are gathered in order, and a rank writes one file at a time. So a matrix is
 * fetched when its first byte is asked for, and is still there for the others. */
static moiety_status gather_transposed(const writer *w, const pending_file *p, range bytes,
                                       int rank, char *to, moiety_error *err)
{
    const int64_t *length = p->stored.shape.length, size = p->stored.bytes / length[0];
    moiety_status status = MOIETY_OK;
    for (int64_t first = bytes.begin / size * size; first < range_end(bytes); first += size) {
        const range matrix = {first, size}, part = range_overlap(bytes, matrix);
        const moiety_status gathered = part.begin == first
                                           ? gather_matrix(w, p, matrix, rank, status ? NULL : err)
                                           : MOIETY_OK;
        if (!status) status = gathered;
        if (rank == moiety_comm_rank(w->world))
            copy_transposed(to + (part.begin - bytes.begin),
                            elements_in((range){part.begin - first, part.count}, p->stored.type),
                            w->matrix, length[2], length[1], dtype_size(p->stored.type));
    }
    return status;
}

/* Posts this rank's messages for sending a file's next chunk to the rank that writes the file.
 * Returns the chunk's size in bytes. */
static size_t gather_chunk(const writer *w, pending_file *p, int rank, char *to,
                           moiety_status *status, moiety_error *err)
{
    const tensor_set *set = p->file->set;
    int64_t filled = 0;
    while (!is_gathered(p) && WRITER_CHUNK - filled >= MAX_ELEMENT_BYTES) {
        const int64_t free_bytes = (WRITER_CHUNK - filled) / MAX_ELEMENT_BYTES * MAX_ELEMENT_BYTES;
        const range bytes = {p->bytes_left.begin, min_i64(p->bytes_left.count, free_bytes)};
        const moiety_status gathered =
            p->stored.transposed && bytes.count
                ? gather_transposed(w, p, bytes, rank, to + filled, *status ? NULL : err)
                : set->gather(set, p->tensor, bytes, rank, to + filled, *status ? NULL : err);
        if (!*status) *status = gathered;
        filled += bytes.count;
        p->bytes_left = (range){range_end(bytes), p->bytes_left.count - bytes.count};
        if (p->bytes_left.count == 0) *p = at_tensor(p->file, p->tensor + 1);
    }
    return (size_t)filled;
}

static moiety_status append(const writer *w, output_file *out, running_checksum *sum,
                            const char *bytes, size_t size, moiety_error *err)
{
    running_checksum_add(sum, bytes, size);
    if (!w->snapshot) return output_write(out, bytes, size, err);
    if (bytes != snapshot_end(w->snapshot)) memcpy(snapshot_end(w->snapshot), bytes, size);
    snapshot_grow(w->snapshot, size);
    return MOIETY_OK;
}

static moiety_status start_file(const writer *w, const tensor_file *f, output_file *out,
                                running_checksum *sum, moiety_error *err)
{
    moiety_status status = w->snapshot
                               ? snapshot_start_file(w->snapshot, f->name, err)
                               : output_create(out, path_join(w->folder, f->name).text, err);
    char *header = NULL;
    size_t size = 0;
    if (!status) status = tensor_file_header(f, &header, &size, err);
    if (!status && header) status = append(w, out, sum, header, size, err);
    free(header);
    return status;
}

/* Rank i writes the pending file `wave.begin + i`. */
static moiety_status write_wave(writer *w, range wave, output_file *out, moiety_error *err)
{
    const int rank = moiety_comm_rank(w->world);
    const bool writes = rank < wave.count;
    pending_file *files = &w->pending[wave.begin];
    running_checksum sum = {0};
    moiety_status status = writes ? start_file(w, files[rank].file, out, &sum, err) : MOIETY_OK;

    bool more = true;
    for (int64_t round = 1; more && !comm_lost(w->world) && (w->world || !status); round++) {
        size_t bytes = 0;
        char *chunk = w->snapshot && writes && !status ? snapshot_end(w->snapshot) : w->chunk;
        more = false;
        for (int i = 0; i < wave.count; i++) {
            const size_t length =
                gather_chunk(w, &files[i], i, i == rank ? chunk : w->chunk, &status, err);
            if (i == rank) bytes = length;
            more = more || !is_gathered(&files[i]);
        }
        comm_complete(w->world, GATHER_DESCRIPTION);
        if (status || bytes == 0) continue;
        status = append(w, out, &sum, chunk, bytes, err);
        if (!status && !w->snapshot && round % ROUNDS_BEFORE_WRITEBACK == 0)
            output_start_writeback(out);
    }
    if (writes) w->checksums[wave.begin + rank] = running_checksum_result(&sum);
    return moiety_comm_agree(w->world, status, err);
}

static moiety_status write_and_sync(writer *w, range files, moiety_error *err)
{
    const int ranks = moiety_comm_size(w->world);
    output_file outputs[WAVES_BEFORE_SYNC] = {0};
    moiety_status status = MOIETY_OK;
    for (int64_t i = 0; !status && i * ranks < files.count; i++)
        status = write_wave(w, range_overlap(files, (range){files.begin + i * ranks, ranks}),
                            &outputs[i], err);
    for (int i = 0; i < WAVES_BEFORE_SYNC; i++) status = output_close(&outputs[i], status, err);
    return moiety_comm_agree(w->world, status, err);
}

static moiety_status write_index(const writer *w, const tensor_file *first, moiety_error *err)
{
    json_object *index = tensor_files_index(first);
    char name[sizeof first->name];
    snprintf(name, sizeof name, "%s.safetensors.index.json", first->set->stem);
    moiety_status status = MOIETY_OK;
    if (w->snapshot)
        json_object_object_add(w->snapshot->indexes, name, json_object_get(index));
    else
        status = json_write_file(index, path_join(w->folder, name).text, err);
    json_object_put(index);
    return status;
}

static moiety_status write_all(writer *w, json_object *manifest, moiety_error *err)
{
    const bool is_rank_zero = moiety_comm_rank(w->world) == 0;
    const int64_t files_per_sync = (int64_t)moiety_comm_size(w->world) * WAVES_BEFORE_SYNC;
    moiety_status status =
        moiety_comm_agree(w->world, is_rank_zero ? prepare_folders(w, err) : MOIETY_OK, err);
    for (int64_t first = 0; !status && first < w->pending_count; first += files_per_sync)
        status = write_and_sync(
            w, (range){first, min_i64(files_per_sync, w->pending_count - first)}, err);
    if (status) return status;

    comm_sum(w->world, w->checksums, (size_t)w->pending_count * sizeof *w->checksums,
             "the gathering of a checkpoint's checksums");
    for (int64_t i = 0; i < w->pending_count; i++) w->pending[i].file->checksum = w->checksums[i];
    for (const tensor_file *f = w->files.at; f < w->files.at + w->files.count; f++) {
        manifest_put(manifest, f->name, f->checksum);
        if (!status && is_rank_zero && f->number == 1 && f->files_in_set > 1)
            status = write_index(w, f, err);
    }
    return moiety_comm_agree(w->world, status, err);
}

moiety_status write_tensors(moiety_comm *world, const char *folder, const tensor_set *sets,
                            int set_count, const write_options *options, json_object *manifest,
                            moiety_error *err)
{
    writer w = {.world = world, .folder = folder};
    const moiety_status prepared = prepare(&w, sets, set_count, options->shard_bytes, err);
    moiety_status status = moiety_comm_agree(world, prepared, err);
    if (!status && !prepared) {
        status = link_frozen_files(world, folder, w.files, &options->previous, options->notes, err);
        list_pending(&w);
        if (!status && options->snapshot) status = reserve_snapshot(&w, options->snapshot, err);
        if (!status) status = write_all(&w, manifest, err);
    }
    free(w.files.at);
    free(w.pending);
    free(w.checksums);
    free(w.chunk);
    free(w.matrix);
    return status;
}
