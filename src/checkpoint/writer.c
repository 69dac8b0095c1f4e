/* Writing sets of tensors as safetensors files.
 *
 * Files are written in waves, and in a wave each rank writes one file. In each round of a wave,
 * every rank gathers the next chunk of its file from the ranks that own the shards, and writes it.
 * A round is one all-to-all, however many owners there are. A rank follows only its own file and
 * the files to which it sends something.
 *
 * A rank whose write has failed keeps receiving, so that no other rank blocks. Files are synced
 * only after many waves, so that the disk writes the earlier files while the later ones are
 * gathered. */
#include "checkpoint/writer.h"

#include "base/folder.h"
#include "base/transpose.h"
#include "checkpoint/file_cursor.h"
#include "checkpoint/manifest.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define GATHER_DESCRIPTION "the gathering of a checkpoint's files"

enum { WRITEBACK_BYTES = 16 << 20, WAVES_BEFORE_SYNC = 32 };

typedef struct {
    moiety_comm *world;
    const char *folder;
    tensor_file_list files;
    tensor_file **pending;    /* the files to write; file i is written by rank i % ranks */
    file_checksum *checksums; /* one for each pending file */
    int64_t *chunk_counts;    /* one for each pending file */
    int64_t pending_count;
    file_cursor *cursors; /* of the current wave */
    int cursor_count;
    char *chunk;
    char *matrix;       /* for a matrix that this rank transposes */
    snapshot *snapshot; /* if set, the files go here instead of to disk */
} writer;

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
        const tensor_file *f = w->pending[wave.begin + rank];
        const bool is_own = rank == moiety_comm_rank(w->world);
        if (is_own || sends_to(f, rank))
            w->cursors[w->cursor_count++] = cursor_at_start(f, rank, is_own ? WRITES : SENDS);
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
    w->chunk_counts = calloc((size_t)w->files.count + 1, sizeof *w->chunk_counts);
    w->cursors = malloc((size_t)(wave + 1) * sizeof *w->cursors);
    w->chunk = malloc(WRITER_CHUNK);
    const bool has_memory = w->pending && w->checksums && w->chunk_counts && w->cursors && w->chunk;
    return status || has_memory ? status : FAIL_MEMORY(err);
}

static void list_pending(writer *w)
{
    for (tensor_file *f = w->files.at; f < w->files.at + w->files.count; f++) {
        if (!f->is_linked) w->pending[w->pending_count++] = f;
    }
}

/* Collective: counts every file's chunks, and makes room for the largest matrix that this rank
 * transposes. */
static moiety_status measure_files(writer *w, moiety_error *err)
{
    const int rank = moiety_comm_rank(w->world);
    int64_t bytes = 0;
    for (int64_t i = rank; i < w->pending_count; i += moiety_comm_size(w->world)) {
        for (file_cursor p = cursor_at_start(w->pending[i], rank, DRY_RUN); !cursor_is_done(&p);
             w->chunk_counts[i]++) {
            bytes = max_i64(bytes, p.matrix.bytes);
            cursor_gather_chunk(&p, NULL, NULL, &(moiety_status){MOIETY_OK}, NULL);
        }
    }
    comm_sum(w->world, w->chunk_counts, (size_t)w->pending_count * sizeof *w->chunk_counts,
             GATHER_DESCRIPTION);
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

/* Returns where the next bytes of this rank's file are put together. */
static char *next_chunk(const writer *w, moiety_status status)
{
    return w->snapshot && !status ? snapshot_end(w->snapshot) : w->chunk;
}

static moiety_status append_transposed(const writer *w, output_file *out, running_checksum *sum,
                                       source_matrix m, moiety_error *err)
{
    moiety_status status = MOIETY_OK;
    for (int64_t done = 0; !status && done < m.bytes; done += WRITER_CHUNK) {
        const range bytes = {done, min_i64(WRITER_CHUNK, m.bytes - done)};
        char *chunk = next_chunk(w, status);
        copy_transposed(chunk, elements_in(bytes, m.type), w->matrix, m.rows, m.cols,
                        dtype_size(m.type));
        status = append(w, out, sum, chunk, (size_t)bytes.count, err);
    }
    return status;
}

/* Collective: gathers the next chunk of each of the wave's files, and writes this rank's. */
static moiety_status write_round(writer *w, output_file *out, running_checksum *sum,
                                 moiety_status status, moiety_error *err)
{
    gathered_chunk own = {0};
    char *chunk = NULL;
    for (file_cursor *p = w->cursors; p < w->cursors + w->cursor_count; p++) {
        if (p->role == WRITES) {
            chunk = next_chunk(w, status);
            own = cursor_gather_chunk(p, chunk, w->matrix, &status, err);
        } else {
            cursor_gather_chunk(p, NULL, NULL, &status, err);
        }
    }
    comm_complete_packed(w->world, GATHER_DESCRIPTION);
    if (status || !chunk) return status;
    return own.bytes ? append(w, out, sum, chunk, (size_t)own.bytes, err)
                     : append_transposed(w, out, sum, own.finished_matrix, err);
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

    int64_t rounds = 0, flushed = 0;
    for (int64_t i = wave.begin; i < range_end(wave); i++)
        rounds = max_i64(rounds, w->chunk_counts[i]);
    for (int64_t i = 0; i < rounds && !comm_lost(w->world) && (w->world || !status); i++) {
        status = write_round(w, out, &sum, status, err);
        if (status || w->snapshot || sum.bytes - flushed < WRITEBACK_BYTES) continue;
        output_start_writeback(out);
        flushed = sum.bytes;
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
    moiety_status status = measure_files(w, err);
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
    comm_release_staging(world);
    free(w.files.at);
    free(w.pending);
    free(w.checksums);
    free(w.chunk_counts);
    free(w.cursors);
    free(w.chunk);
    free(w.matrix);
    return status;
}
