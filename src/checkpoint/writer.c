/* Writing sets of tensors as safetensors files.
 *
 * Files are written in waves, and in a wave each rank writes one file. In each round of a wave,
 * every rank gathers the next chunk of its file from the ranks that own the shards, and writes it.
 * A rank follows only its own file and the files to which it sends something. All ranks post their
 * messages in the order of round, file and offset, so none waits for a message that comes later.
 *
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

/* A file that this rank writes or sends to, and the position up to which it has been gathered. */
typedef struct {
    const tensor_file *file;
    int rank; /* the file's writer */
    int64_t tensor;
    stored_tensor stored; /* describes `tensor`, but has no name */
    range bytes_left;     /* the bytes of `tensor` that are not gathered yet */
    range involved;       /* contains the bytes of `tensor` that this rank sends or writes */
} file_cursor;

typedef struct {
    moiety_comm *world;
    const char *folder;
    tensor_file_list files;
    tensor_file **pending;    /* the files to write; file i is written by rank i % ranks */
    file_checksum *checksums; /* one for each pending file */
    int64_t pending_count;
    file_cursor *cursors; /* of the current wave */
    int cursor_count;
    char *chunk;
    char *matrix;       /* one matrix of the transposed tensor that this rank is writing, if any */
    snapshot *snapshot; /* if set, the files go here instead of to disk */
} writer;

static bool is_writer(const writer *w, const file_cursor *p)
{
    return p->rank == moiety_comm_rank(w->world);
}

static bool is_gathered(const file_cursor *p)
{
    return p->tensor == range_end(p->file->tensors);
}

static void move_to_tensor(const writer *w, file_cursor *p, int64_t index)
{
    const tensor_set *set = p->file->set;
    p->tensor = index;
    if (is_gathered(p)) return;
    tensor_name name;
    p->stored = set->describe(set, index, &name);
    p->stored.name = NULL;
    p->bytes_left = (range){0, p->stored.bytes};
    p->involved = is_writer(w, p) ? p->bytes_left : set->sent_bytes(set, index, p->rank);
}

static bool sends_to(const tensor_file *f, int rank)
{
    for (int64_t i = f->tensors.begin; i < range_end(f->tensors); i++) {
        if (f->set->sent_bytes(f->set, i, rank).count) return true;
    }
    return false;
}

/* Makes a cursor for each of the wave's files that this rank writes or sends to. */
static void start_cursors(writer *w, range wave)
{
    w->cursor_count = 0;
    for (int rank = 0; rank < wave.count; rank++) {
        file_cursor p = {w->pending[wave.begin + rank], rank};
        if (!is_writer(w, &p) && !sends_to(p.file, rank)) continue;
        move_to_tensor(w, &p, p.file->tensors.begin);
        w->cursors[w->cursor_count++] = p;
    }
}

static moiety_status prepare(writer *w, const tensor_set *sets, int set_count, int64_t shard_bytes,
                             moiety_error *err)
{
    moiety_status status = MOIETY_OK;
    for (int i = 0; !status && i < set_count; i++)
        status = tensor_files_add(&w->files, &sets[i], shard_bytes, err);
    const int64_t wave = min_i64(w->files.count, moiety_comm_size(w->world));
    w->pending = calloc((size_t)w->files.count + 1, sizeof(tensor_file *));
    w->checksums = calloc((size_t)w->files.count + 1, sizeof *w->checksums);
    w->cursors = malloc((size_t)(wave + 1) * sizeof *w->cursors);
    w->chunk = malloc(WRITER_CHUNK);
    return status || (w->pending && w->checksums && w->cursors && w->chunk) ? status
                                                                            : FAIL_MEMORY(err);
}

static void list_pending(writer *w)
{
    for (tensor_file *f = w->files.at; f < w->files.at + w->files.count; f++) {
        if (!f->is_linked) w->pending[w->pending_count++] = f;
    }
}

/* Makes room for the largest matrix of a transposed tensor in this rank's files. */
static moiety_status allocate_matrix(writer *w, moiety_error *err)
{
    int64_t bytes = 0;
    for (int64_t i = moiety_comm_rank(w->world); i < w->pending_count;
         i += moiety_comm_size(w->world)) {
        const tensor_file *f = w->pending[i];
        for (int64_t index = f->tensors.begin; index < range_end(f->tensors); index++) {
            tensor_name name;
            const stored_tensor t = f->set->describe(f->set, index, &name);
            if (t.transposed && t.bytes) bytes = max_i64(bytes, t.bytes / t.shape.length[0]);
        }
    }
    w->matrix = malloc((size_t)bytes + 1);
    return w->matrix ? MOIETY_OK : FAIL_MEMORY(err);
}

static moiety_status reserve_snapshot(writer *w, snapshot *s, moiety_error *err)
{
    int64_t files = 0, bytes = 0;
    for (int64_t i = moiety_comm_rank(w->world); i < w->pending_count;
         i += moiety_comm_size(w->world)) {
        files++;
        bytes += tensor_file_max_bytes(w->pending[i]);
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
        const tensor_file *f = w->pending[i];
        if (w->snapshot && i % moiety_comm_size(w->world))
            status = text_list_add(&w->snapshot->other_ranks_files, err, "%s", f->name);
        if (!w->snapshot && f->number == 1)
            status = folder_make(path_parent(path_join(w->folder, f->name).text).text, err);
    }
    return status;
}

/* Posts this rank's messages for some bytes of the cursor's tensor, if it has any. */
static moiety_status gather_bytes(const writer *w, const file_cursor *p, range bytes, char *to,
                                  moiety_error *err)
{
    const tensor_set *set = p->file->set;
    return is_writer(w, p) || range_overlap(bytes, p->involved).count
               ? set->gather(set, p->tensor, bytes, p->rank, to, err)
               : MOIETY_OK;
}

/* Gathers a matrix of a transposed tensor, in its source's order, into its writer's `matrix`. */
static moiety_status gather_matrix(const writer *w, const file_cursor *p, range bytes,
                                   moiety_error *err)
{
    moiety_status status = MOIETY_OK;
    for (int64_t done = 0; done < bytes.count && (w->world || !status); done += WRITER_CHUNK) {
        const range next = {bytes.begin + done, min_i64(WRITER_CHUNK, bytes.count - done)};
        const moiety_status gathered = gather_bytes(
            w, p, next, is_writer(w, p) ? w->matrix + done : NULL, status ? NULL : err);
        if (!status) status = gathered;
        comm_complete(w->world, GATHER_DESCRIPTION);
    }
    return status;
}

/* A file's bytes are gathered in order, and a rank writes one file at a time. So a matrix is
 * fetched when its first byte is asked for, and is still there for the others. */
static moiety_status gather_transposed(const writer *w, const file_cursor *p, range bytes, char *to,
                                       moiety_error *err)
{
    const int64_t *length = p->stored.shape.length, size = p->stored.bytes / length[0];
    moiety_status status = MOIETY_OK;
    for (int64_t first = bytes.begin / size * size; first < range_end(bytes); first += size) {
        const range matrix = {first, size}, part = range_overlap(bytes, matrix);
        const moiety_status gathered =
            part.begin == first && range_overlap(matrix, p->involved).count
                ? gather_matrix(w, p, matrix, status ? NULL : err)
                : MOIETY_OK;
        if (!status) status = gathered;
        if (is_writer(w, p))
            copy_transposed(to + (part.begin - bytes.begin),
                            elements_in((range){part.begin - first, part.count}, p->stored.type),
                            w->matrix, length[2], length[1], dtype_size(p->stored.type));
    }
    return status;
}

/* Posts this rank's messages for sending a file's next chunk to the rank that writes the file.
 * Returns the chunk's size in bytes. */
static size_t gather_chunk(const writer *w, file_cursor *p, char *to, moiety_status *status,
                           moiety_error *err)
{
    int64_t filled = 0;
    while (!is_gathered(p) && WRITER_CHUNK - filled >= MAX_ELEMENT_BYTES) {
        const int64_t free_bytes = (WRITER_CHUNK - filled) / MAX_ELEMENT_BYTES * MAX_ELEMENT_BYTES;
        const range bytes = {p->bytes_left.begin, min_i64(p->bytes_left.count, free_bytes)};
        const moiety_status gathered =
            p->stored.transposed && bytes.count
                ? gather_transposed(w, p, bytes, to + filled, *status ? NULL : err)
                : gather_bytes(w, p, bytes, to + filled, *status ? NULL : err);
        if (!*status) *status = gathered;
        filled += bytes.count;
        p->bytes_left = (range){range_end(bytes), p->bytes_left.count - bytes.count};
        if (p->bytes_left.count == 0) move_to_tensor(w, p, p->tensor + 1);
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
    running_checksum sum = {0};
    moiety_status status =
        writes ? start_file(w, w->pending[wave.begin + rank], out, &sum, err) : MOIETY_OK;
    start_cursors(w, wave);

    bool more = true;
    for (int64_t round = 1; more && !comm_lost(w->world) && (w->world || !status); round++) {
        size_t bytes = 0;
        char *chunk = w->snapshot && writes && !status ? snapshot_end(w->snapshot) : w->chunk;
        more = false;
        for (file_cursor *p = w->cursors; p < w->cursors + w->cursor_count; p++) {
            const size_t length =
                gather_chunk(w, p, is_writer(w, p) ? chunk : w->chunk, &status, err);
            if (is_writer(w, p)) bytes = length;
            more = more || !is_gathered(p);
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
    moiety_status status = allocate_matrix(w, err);
    if (!status && is_rank_zero) status = prepare_folders(w, err);
    status = moiety_comm_agree(w->world, status, err);
    for (int64_t first = 0; !status && first < w->pending_count; first += files_per_sync)
        status = write_and_sync(
            w, (range){first, min_i64(files_per_sync, w->pending_count - first)}, err);
    if (status) return status;

    comm_sum(w->world, w->checksums, (size_t)w->pending_count * sizeof *w->checksums,
             "the gathering of a checkpoint's checksums");
    for (int64_t i = 0; i < w->pending_count; i++) w->pending[i]->checksum = w->checksums[i];
    for (const tensor_file *f = w->files.at; f < w->files.at + w->files.count; f++) {
        if (is_rank_zero || file_is_frozen(f)) manifest_put(manifest, f->name, f->checksum);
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
    free(w.cursors);
    free(w.chunk);
    free(w.matrix);
    return status;
}
