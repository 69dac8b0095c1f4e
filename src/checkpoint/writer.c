/* Writing sets of tensors as safetensors files.
 *
 * File i is written by rank i % ranks, and as many files as there are ranks are under way at once.
 * In each turn, every writer collects the next piece of its file, and writes it. A writer that has
 * failed goes on receiving, so that nobody waits for it. Files are synced many waves at a time, so
 * that the disk works on the last while the next are collected. */
#include "checkpoint/writer.h"

#include "base/folder.h"
#include "checkpoint/manifest.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { WIDEST_NUMBER = 8, HEADER_WORDS = 64, TURNS_BEFORE_HURRY = 8, WAVES_BEFORE_SYNC = 32 };

typedef struct {
    const tensor_set *set;
    range tensors;
    int number, of; /* among its set's files, from 1 */
    char name[128];
    int64_t next; /* the tensor that is being collected */
    range left;   /* and its bytes that are still to come */
} tensor_file;

typedef struct {
    moiety_comm *world;
    const char *folder;
    tensor_file *files; /* set after set */
    int64_t file_count;
    file_facts *facts;
    char *piece;
    snapshot *held; /* where the files go instead of the disk, or NULL */
} writing;

static int64_t bytes_of(const tensor_set *set, int64_t index)
{
    tensor_name room;
    return index < set->count ? set->describe(set, index, &room).bytes : 0;
}

/* More than the header can need for it. */
static int64_t header_room(const stored_tensor *t)
{
    enum { DIGITS = 20 };
    return (int64_t)strlen(t->name) + HEADER_WORDS + (int64_t)DIGITS * (t->shape.axes + 2);
}

static int64_t room_for(const tensor_set *set, int64_t index)
{
    tensor_name room;
    const stored_tensor t = set->describe(set, index, &room);
    return t.bytes + header_room(&t);
}

static range tensors_from(const tensor_set *set, int64_t first, int64_t file_bytes)
{
    int64_t end = first, data = 0, header = HEADER_WORDS;
    for (; end < set->count; end++) {
        tensor_name room;
        const stored_tensor t = set->describe(set, end, &room);
        data += t.bytes;
        header += header_room(&t);
        if ((header + data > file_bytes || header > MAX_HEADER_BYTES) && end > first) break;
    }
    return (range){first, end - first};
}

static int count_files(const tensor_set *set, int64_t file_bytes)
{
    int count = 1;
    for (range r = tensors_from(set, 0, file_bytes); range_end(r) < set->count; count++)
        r = tensors_from(set, range_end(r), file_bytes);
    return count;
}

static moiety_status add_files(writing *w, const tensor_set *set, int64_t file_bytes,
                               moiety_error *err)
{
    const int count = count_files(set, file_bytes);
    tensor_file *grown = realloc(w->files, (size_t)(w->file_count + count) * sizeof *grown);
    if (!grown) return FAIL_MEMORY(err);
    w->files = grown;
    int64_t first = 0;
    for (int number = 1; number <= count; number++) {
        tensor_file *f = &w->files[w->file_count++];
        *f = (tensor_file){set,           tensors_from(set, first, file_bytes), number, count,
                           .next = first, .left = {0, bytes_of(set, first)}};
        if (count == 1)
            snprintf(f->name, sizeof f->name, "%s.safetensors", set->stem);
        else
            snprintf(f->name, sizeof f->name, "%s-%05d-of-%05d.safetensors", set->stem, number,
                     count);
        first = range_end(f->tensors);
    }
    return MOIETY_OK;
}

static moiety_status prepare(writing *w, const tensor_set *sets, int set_count, int64_t file_bytes,
                             moiety_error *err)
{
    moiety_status status = MOIETY_OK;
    for (int i = 0; !status && i < set_count; i++) status = add_files(w, &sets[i], file_bytes, err);
    w->facts = calloc((size_t)w->file_count + 1, sizeof *w->facts);
    w->piece = malloc(WRITER_PIECE);
    return status || (w->facts && w->piece) ? status : FAIL_MEMORY(err);
}

static moiety_status reserve(writing *w, snapshot *later, moiety_error *err)
{
    const int rank = moiety_comm_rank(w->world), ranks = moiety_comm_size(w->world);
    int64_t files = 0, bytes = 0;
    for (int64_t i = 0; i < w->file_count; i++) {
        if (i % ranks != rank) continue;
        const tensor_file *f = &w->files[i];
        files++;
        bytes += HEADER_WORDS;
        for (int64_t t = f->tensors.begin; t < range_end(f->tensors); t++)
            bytes += room_for(f->set, t);
    }
    const moiety_status status = snapshot_reserve(later, w->world, files, bytes, err);
    if (later->taken) w->held = later;
    return status;
}

/* On rank 0. */
static moiety_status make_way(const writing *w, moiety_error *err)
{
    moiety_status status = MOIETY_OK;
    for (int64_t i = 0; !status && i < w->file_count; i++) {
        const tensor_file *f = &w->files[i];
        if (w->held && i % moiety_comm_size(w->world))
            status = text_list_add(&w->held->others, err, "%s", f->name);
        if (!w->held && f->number == 1)
            status = folder_make(path_parent(path_join(w->folder, f->name).text).text, err);
    }
    return status;
}

static bool is_collected(const tensor_file *f)
{
    return f->next == range_end(f->tensors);
}

/* Lists this rank's part in moving a file's next piece to its writer. Returns the piece's length.
 */
static size_t collect_piece(tensor_file *f, int writer, char *to, moiety_status *status,
                            moiety_error *err)
{
    int64_t filled = 0;
    while (!is_collected(f) && WRITER_PIECE - filled >= WIDEST_NUMBER) {
        const int64_t room = (WRITER_PIECE - filled) / WIDEST_NUMBER * WIDEST_NUMBER;
        const range bytes = {f->left.begin, min_i64(f->left.count, room)};
        const moiety_status brought =
            f->set->bring(f->set, f->next, bytes, writer, to + filled, *status ? NULL : err);
        if (!*status) *status = brought;
        filled += bytes.count;
        f->left = (range){range_end(bytes), f->left.count - bytes.count};
        if (f->left.count == 0) f->left = (range){0, bytes_of(f->set, ++f->next)};
    }
    return (size_t)filled;
}

static moiety_status put(const writing *w, output_file *out, running_sum *sum, const char *bytes,
                         size_t size, moiety_error *err)
{
    running_sum_add(sum, bytes, size);
    if (!w->held) return output_write(out, bytes, size, err);
    if (bytes != snapshot_end(w->held)) memcpy(snapshot_end(w->held), bytes, size);
    snapshot_grow(w->held, size);
    return MOIETY_OK;
}

static moiety_status start_file(const writing *w, const tensor_file *f, output_file *out,
                                running_sum *sum, moiety_error *err)
{
    safetensors_header header = {0};
    moiety_status status = w->held ? snapshot_start_file(w->held, f->name, err)
                                   : output_create(out, path_join(w->folder, f->name).text, err);
    for (int64_t i = f->tensors.begin; !status && i < range_end(f->tensors); i++) {
        tensor_name room;
        const stored_tensor next = f->set->describe(f->set, i, &room);
        status = safetensors_add(&header, &next, err);
    }
    char *bytes = NULL;
    size_t size = 0;
    if (!status) status = safetensors_encode(&header, &bytes, &size, err);
    if (!status && bytes) status = put(w, out, sum, bytes, size, err);
    free(bytes);
    json_object_put(header.entries);
    return status;
}

/* Rank i writes file `wave.begin + i`. */
static moiety_status write_wave(writing *w, range wave, output_file *out, moiety_error *err)
{
    const int rank = moiety_comm_rank(w->world);
    tensor_file *files = &w->files[wave.begin];
    running_sum sum = {0};
    moiety_status status =
        rank < wave.count ? start_file(w, &files[rank], out, &sum, err) : MOIETY_OK;

    bool more = true;
    for (int64_t turn = 1; more && !comm_lost(w->world) && (w->world || !status); turn++) {
        size_t bytes = 0;
        char *piece = w->held && rank < wave.count && !status ? snapshot_end(w->held) : w->piece;
        more = false;
        for (int writer = 0; writer < wave.count; writer++) {
            const size_t length = collect_piece(&files[writer], writer,
                                                writer == rank ? piece : w->piece, &status, err);
            if (writer == rank) bytes = length;
            more = more || !is_collected(&files[writer]);
        }
        comm_complete(w->world, "the gathering of a checkpoint's files");
        if (status || bytes == 0) continue;
        status = put(w, out, &sum, piece, bytes, err);
        if (!status && !w->held && turn % TURNS_BEFORE_HURRY == 0) output_hurry(out);
    }
    if (rank < wave.count) w->facts[wave.begin + rank] = running_sum_facts(&sum);
    return moiety_comm_agree(w->world, status, err);
}

static moiety_status write_and_sync(writing *w, range files, moiety_error *err)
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

/* `files` are all of one set's. */
static moiety_status write_index(const writing *w, const tensor_file *files, moiety_error *err)
{
    const tensor_set *set = files->set;
    json_object *weight_map = json_object_new_object();
    int64_t bytes = 0;
    moiety_status status = MOIETY_OK;
    for (const tensor_file *f = files; f < files + files->of; f++) {
        for (int64_t i = f->tensors.begin; i < range_end(f->tensors); i++) {
            tensor_name room;
            const stored_tensor next = set->describe(set, i, &room);
            json_object_object_add(weight_map, next.name,
                                   json_object_new_string(path_name(f->name)));
            bytes += next.bytes;
        }
    }
    json_object *index =
        JSON_OBJECT({"metadata", JSON_OBJECT({"total_size", json_object_new_int64(bytes)})},
                    {"weight_map", weight_map});
    char name[sizeof files->name];
    snprintf(name, sizeof name, "%s.safetensors.index.json", set->stem);
    if (w->held)
        json_object_object_add(w->held->indexes, name, json_object_get(index));
    else
        status = json_write_file(index, path_join(w->folder, name).text, err);
    json_object_put(index);
    return status;
}

static moiety_status write_all(writing *w, json_object *manifest, moiety_error *err)
{
    const int64_t at_once = (int64_t)moiety_comm_size(w->world) * WAVES_BEFORE_SYNC;
    moiety_status status = moiety_comm_agree(
        w->world, moiety_comm_rank(w->world) == 0 ? make_way(w, err) : MOIETY_OK, err);
    for (int64_t first = 0; !status && first < w->file_count; first += at_once)
        status = write_and_sync(w, (range){first, min_i64(at_once, w->file_count - first)}, err);
    if (status) return status;

    comm_sum(w->world, w->facts, (size_t)w->file_count * sizeof *w->facts,
             "the gathering of a checkpoint's checksums");
    for (int64_t i = 0; i < w->file_count; i++) {
        const tensor_file *f = &w->files[i];
        manifest_put(manifest, f->name, w->facts[i]);
        if (!status && moiety_comm_rank(w->world) == 0 && f->number == 1 && f->of > 1)
            status = write_index(w, f, err);
    }
    return moiety_comm_agree(w->world, status, err);
}

moiety_status write_tensors(moiety_comm *world, const char *folder, const tensor_set *sets,
                            int set_count, int64_t file_bytes, json_object *manifest,
                            snapshot *later, moiety_error *err)
{
    writing w = {world, folder};
    const moiety_status prepared = prepare(&w, sets, set_count, file_bytes, err);
    moiety_status status = moiety_comm_agree(world, prepared, err);
    if (!status && !prepared && later) status = reserve(&w, later, err);
    if (!status && !prepared) status = write_all(&w, manifest, err);
    free(w.files);
    free(w.facts);
    free(w.piece);
    return status;
}
