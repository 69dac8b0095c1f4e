/* Tensor files in memory, and their way to the disk. */
#include "checkpoint/snapshot.h"

#include "base/file.h"
#include "base/folder.h"
#include "base/machine.h"
#include "comm/hosts.h"

#include <stdlib.h>
#include <sys/mman.h>

enum { PIECE = 16 << 20 };

static bool map(snapshot *s, int64_t files, int64_t bytes)
{
    const size_t room = (size_t)max_i64(bytes, 1);
    void *memory = mmap(NULL, room, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) return false;
    madvise(memory, room, MADV_HUGEPAGE);
    *s = (snapshot){true, memory, room, .places = calloc((size_t)files + 1, sizeof *s->places),
                    .indexes = json_object()};
    return s->places && s->indexes;
}

moiety_status snapshot_reserve(snapshot *s, moiety_comm *world, int64_t files, int64_t bytes,
                               moiety_error *err)
{
    double on_host = (double)bytes;
    const moiety_status status = world ? host_total(world, &on_host, err) : MOIETY_OK;
    if (status) return status;
    int64_t lacking = 2 * on_host > machine_shared_memory() ||
                      2 * (double)bytes > machine_free_memory() || !map(s, files, bytes);
    comm_sum(world, &lacking, sizeof lacking, "the check of the room for a snapshot");
    if (lacking) snapshot_free(s);
    return comm_status(world, err);
}

void snapshot_free(snapshot *s)
{
    if (s->memory) munmap(s->memory, s->room);
    text_list_clear(&s->names);
    free(s->places);
    text_list_clear(&s->others);
    json_decref(s->indexes);
    *s = (snapshot){0};
}

moiety_status snapshot_start_file(snapshot *s, const char *name, moiety_error *err)
{
    s->places[s->names.count] = (range){(int64_t)s->used, 0};
    return text_list_add(&s->names, err, "%s", name);
}

void snapshot_grow(snapshot *s, size_t bytes)
{
    s->places[s->names.count - 1].count += (int64_t)bytes;
    s->used += bytes;
}

static moiety_status write_pieces(snapshot *s, range place, output_file *out, moiety_error *err)
{
    moiety_status status = MOIETY_OK;
    for (int64_t at = place.begin / PIECE * PIECE; !status && at < range_end(place); at += PIECE) {
        const range piece = range_overlap(place, (range){at, PIECE});
        status = output_write(out, s->memory + piece.begin, (size_t)piece.count, err);
        s->written += piece.count;
        if (range_end(piece) < at + PIECE) continue;
        output_hurry(out);
        madvise(s->memory + at, PIECE, MADV_DONTNEED);
    }
    return status;
}

static moiety_status write_file(snapshot *s, range place, const char *path, moiety_error *err)
{
    output_file out = {0};
    char *unsynced = text_format("%s.part", path);
    moiety_status status = unsynced ? folder_make(path_parent(path).text, err) : FAIL_MEMORY(err);
    if (!status) status = output_create(&out, unsynced, err);
    if (!status) status = write_pieces(s, place, &out, err);
    status = output_close(&out, status, err);
    if (!status) status = path_move(unsynced, path, err);
    free(unsynced);
    return status;
}

moiety_status snapshot_write(snapshot *s, const char *folder, moiety_error *err)
{
    moiety_status status = MOIETY_OK;
    for (size_t i = 0; !status && i < s->names.count; i++)
        status = write_file(s, s->places[i], path_join(folder, s->names.items[i]).text, err);
    const char *name;
    const json_t *index;
    json_object_foreach (s->indexes, name, index) {
        const file_path path = path_join(folder, name);
        if (!status) status = folder_make(path_parent(path.text).text, err);
        if (!status) status = json_write_file(index, path.text, err);
    }
    return status;
}

bool snapshot_others_written(const snapshot *s, const char *folder)
{
    for (size_t i = s->others.count; i > 0; i--) {
        if (!path_exists(path_join(folder, s->others.items[i - 1]).text)) return false;
    }
    return true;
}
