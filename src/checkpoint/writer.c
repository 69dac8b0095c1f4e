/* Writing sets of tensors as safetensors files.
 *
 * Files are written in waves, in which each rank writes one. In each round of a wave, every writer
 * gathers the next piece of its file from the ranks that own it, and writes it. A writer that has
 * failed goes on receiving, so that no rank waits for it. Files are synced many waves at a time, so
 * that the disk works on the earlier files while the later ones are gathered. */
#include "checkpoint/writer.h"

#include "base/folder.h"
#include "checkpoint/manifest.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { WIDEST_ELEMENT = 8, ROUNDS_BEFORE_WRITEBACK = 8, WAVES_BEFORE_SYNC = 32 };

/* A file that has to be written, and how far it is gathered. */
typedef struct {
    tensor_file *file;
    int64_t tensor;
    range bytes_left; /* of that tensor */
} pending_file;

typedef struct {
    moiety_comm *world;
    const char *folder;
    tensor_file_list files;
    pending_file *pending; /* the i-th is written by rank i % ranks */
    file_facts *facts;     /* of each pending file */
    int64_t pending_count;
    char *piece;
    snapshot *snapshot; /* that takes the files in place of the disk, or NULL */
} writer;

static int64_t bytes_of(const tensor_set *set, int64_t index)
{
    tensor_name name;
    return index < set->count ? set->describe(set, index, &name).bytes : 0;
}

static moiety_status prepare(writer *w, const tensor_set *sets, int set_count, int64_t file_bytes,
                             moiety_error *err)
{
    moiety_status status = MOIETY_OK;
    for (int i = 0; !status && i < set_count; i++)
        status = tensor_files_add(&w->files, &sets[i], file_bytes, err);
    w->pending = calloc((size_t)w->files.count + 1, sizeof *w->pending);
    w->facts = calloc((size_t)w->files.count + 1, sizeof *w->facts);
    w->piece = malloc(WRITER_PIECE);
    return status || (w->pending && w->facts && w->piece) ? status : FAIL_MEMORY(err);
}

static void list_pending(writer *w)
{
    for (tensor_file *f = w->files.at; f < w->files.at + w->files.count; f++) {
        if (!f->is_linked)
            w->pending[w->pending_count++] =
                (pending_file){f, f->tensors.begin, {0, bytes_of(f->set, f->tensors.begin)}};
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

/* On rank 0: creates the folders or, for a snapshot, notes the files that other ranks will write.
 */
static moiety_status prepare_folders(const writer *w, moiety_error *err)
{
    moiety_status status = MOIETY_OK;
    for (int64_t i = 0; !status && i < w->pending_count; i++) {
        const tensor_file *f = w->pending[i].file;
        if (w->snapshot && i % moiety_comm_size(w->world))
            status = text_list_add(&w->snapshot->others, err, "%s", f->name);
        if (!w->snapshot && f->number == 1)
            status = folder_make(path_parent(path_join(w->folder, f->name).text).text, err);
    }
    return status;
}

static bool is_gathered(const pending_file *p)
{
    return p->tensor == range_end(p->file->tensors);
}

/* Posts this rank's messages for moving a file's next piece to the rank that writes it. Returns the
 * piece's length. */
static size_t gather_piece(pending_file *p, int rank, char *to, moiety_status *status,
                           moiety_error *err)
{
    const tensor_set *set = p->file->set;
    int64_t filled = 0;
    while (!is_gathered(p) && WRITER_PIECE - filled >= WIDEST_ELEMENT) {
        const int64_t free_bytes = (WRITER_PIECE - filled) / WIDEST_ELEMENT * WIDEST_ELEMENT;
        const range bytes = {p->bytes_left.begin, min_i64(p->bytes_left.count, free_bytes)};
        const moiety_status gathered =
            set->gather(set, p->tensor, bytes, rank, to + filled, *status ? NULL : err);
        if (!*status) *status = gathered;
        filled += bytes.count;
        p->bytes_left = (range){range_end(bytes), p->bytes_left.count - bytes.count};
        if (p->bytes_left.count == 0) p->bytes_left = (range){0, bytes_of(set, ++p->tensor)};
    }
    return (size_t)filled;
}

static moiety_status append(const writer *w, output_file *out, running_sum *sum, const char *bytes,
                            size_t size, moiety_error *err)
{
    running_sum_add(sum, bytes, size);
    if (!w->snapshot) return output_write(out, bytes, size, err);
    if (bytes != snapshot_end(w->snapshot)) memcpy(snapshot_end(w->snapshot), bytes, size);
    snapshot_grow(w->snapshot, size);
    return MOIETY_OK;
}

static moiety_status start_file(const writer *w, const tensor_file *f, output_file *out,
                                running_sum *sum, moiety_error *err)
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
    running_sum sum = {0};
    moiety_status status = writes ? start_file(w, files[rank].file, out, &sum, err) : MOIETY_OK;

    bool more = true;
    for (int64_t round = 1; more && !comm_lost(w->world) && (w->world || !status); round++) {
        size_t bytes = 0;
        char *piece = w->snapshot && writes && !status ? snapshot_end(w->snapshot) : w->piece;
        more = false;
        for (int i = 0; i < wave.count; i++) {
            const size_t length =
                gather_piece(&files[i], i, i == rank ? piece : w->piece, &status, err);
            if (i == rank) bytes = length;
            more = more || !is_gathered(&files[i]);
        }
        comm_complete(w->world, GATHERING_FILES);
        if (status || bytes == 0) continue;
        status = append(w, out, &sum, piece, bytes, err);
        if (!status && !w->snapshot && round % ROUNDS_BEFORE_WRITEBACK == 0) output_hurry(out);
    }
    if (writes) w->facts[wave.begin + rank] = running_sum_facts(&sum);
    return moiety_comm_agree(w->world, status, err);
}

static moiety_status write_and_sync(writer *w, range files, moiety_error *err)
{
    const int ranks = moiety_comm_size(w->world);
    output_file open[WAVES_BEFORE_SYNC] = {0};
    moiety_status status = MOIETY_OK;
    for (int64_t i = 0; !status && i * ranks < files.count; i++)
        status = write_wave(w, range_overlap(files, (range){files.begin + i * ranks, ranks}),
                            &open[i], err);
    for (int i = 0; i < WAVES_BEFORE_SYNC; i++) status = output_close(&open[i], status, err);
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
    const int64_t at_once = (int64_t)moiety_comm_size(w->world) * WAVES_BEFORE_SYNC;
    moiety_status status =
        moiety_comm_agree(w->world, is_rank_zero ? prepare_folders(w, err) : MOIETY_OK, err);
    for (int64_t first = 0; !status && first < w->pending_count; first += at_once)
        status = write_and_sync(w, (range){first, min_i64(at_once, w->pending_count - first)}, err);
    if (status) return status;

    comm_sum(w->world, w->facts, (size_t)w->pending_count * sizeof *w->facts,
             "the gathering of a checkpoint's checksums");
    for (int64_t i = 0; i < w->pending_count; i++) w->pending[i].file->facts = w->facts[i];
    for (const tensor_file *f = w->files.at; f < w->files.at + w->files.count; f++) {
        manifest_put(manifest, f->name, f->facts);
        if (!status && is_rank_zero && f->number == 1 && f->files_in_set > 1)
            status = write_index(w, f, err);
    }
    return moiety_comm_agree(w->world, status, err);
}

moiety_status write_tensors(moiety_comm *world, const char *folder, const tensor_set *sets,
                            int set_count, const write_options *options, json_object *manifest,
                            moiety_error *err)
{
    writer w = {world, folder};
    const moiety_status prepared = prepare(&w, sets, set_count, options->file_bytes, err);
    moiety_status status = moiety_comm_agree(world, prepared, err);
    if (!status && !prepared) {
        status = link_frozen_files(world, folder, w.files, &options->previous, options->notes, err);
        list_pending(&w);
        if (!status && options->snapshot) status = reserve_snapshot(&w, options->snapshot, err);
        if (!status) status = write_all(&w, manifest, err);
    }
    free(w.files.at);
    free(w.pending);
    free(w.facts);
    free(w.piece);
    return status;
}
