/* Tensor files in memory, and their way to the disk. */
#include "checkpoint/snapshot.h"

#include "base/file.h"
#include "base/folder.h"
#include "base/machine.h"
#include "comm/hosts.h"

#include <stdlib.h>
#include <sys/mman.h>

enum { PIECE = 16 << 20 };

static bool map(snapshot *s, size_t room)
{
    snapshot_free(s);
    void *memory = mmap(NULL, room, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) return false;
    madvise(memory, room, MADV_DONTFORK); /* or filling it beside a forked child would copy it */
    madvise(memory, room, MADV_HUGEPAGE);
    *s = (snapshot){.memory = memory, .room = room};
    return true;
}

static bool take(snapshot *s, int64_t files, size_t room)
{
    if (s->room < room && (2 * (double)room > machine_free_memory() || !map(s, room))) return false;
    s->taken = true;
    s->places = calloc((size_t)files + 1, sizeof *s->places);
    s->indexes = json_object_new_object();
    return s->places != NULL;
}

moiety_status snapshot_reserve(snapshot *s, moiety_comm *world, int64_t files, int64_t bytes,
                               moiety_error *err)
{
    const size_t room = (size_t)max_i64(bytes, 1);
    double new_on_host = s->room < room ? (double)room : 0;
    const moiety_status status = world ? host_total(world, &new_on_host, err) : MOIETY_OK;
    if (status) return status;
    int64_t lacking = 2 * new_on_host > machine_shared_memory() || !take(s, files, room);
    comm_sum(world, &lacking, sizeof lacking, "the check of the room for a snapshot");
    if (lacking) snapshot_free(s);
    return comm_status(world, err);
}

void snapshot_empty(snapshot *s)
{
    text_list_clear(&s->names);
    free(s->places);
    text_list_clear(&s->others);
    json_object_put(s->indexes);
    *s = (snapshot){.memory = s->memory, .room = s->room};
}

void snapshot_free(snapshot *s)
{
    snapshot_empty(s);
    if (s->memory) munmap(s->memory, s->room);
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
    for (int64_t at = place.begin; !status && at < range_end(place); at += PIECE) {
        const range piece = range_overlap(place, (range){at, PIECE});
        status = output_write(out, s->memory + piece.begin, (size_t)piece.count, err);
        s->written += piece.count;
        if (piece.count == PIECE) output_hurry(out);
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
    const json_object *index;
    JSON_FOREACH (s->indexes, name, index) {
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
