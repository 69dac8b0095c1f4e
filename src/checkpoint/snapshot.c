/* Holding tensor files in memory, and writing them to disk. */
#include "checkpoint/snapshot.h"

#include "base/file.h"
#include "base/folder.h"
#include "base/machine.h"
#include "comm/hosts.h"

#include <stdlib.h>
#include <sys/mman.h>

enum { CHUNK = 16 << 20 };

static bool map_buffer(snapshot *s, size_t capacity)
{
    snapshot_free(s);
    void *memory = mmap(NULL, capacity, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) return false;
    /* Otherwise, writing to the buffer while a forked child exists would copy its pages. */
    madvise(memory, capacity, MADV_DONTFORK);
    madvise(memory, capacity, MADV_HUGEPAGE);
    *s = (snapshot){.memory = memory, .capacity = capacity};
    return true;
}

static bool allocate(snapshot *s, int64_t files, size_t capacity)
{
    if (s->capacity < capacity &&
        (2 * (double)capacity > machine_free_memory() || !map_buffer(s, capacity)))
        return false;
    s->taken = true;
    s->extents = calloc((size_t)files + 1, sizeof *s->extents);
    s->indexes = json_object_new_object();
    return s->extents != NULL;
}

moiety_status snapshot_reserve(snapshot *s, moiety_comm *world, int64_t files, int64_t bytes,
                               moiety_error *err)
{
    const size_t capacity = (size_t)max_i64(bytes, 1);
    double new_on_host = s->capacity < capacity ? (double)capacity : 0;
    int64_t growing_ranks = s->capacity < capacity;
    comm_sum(world, &growing_ranks, sizeof growing_ranks, "the memory check for a snapshot");
    const moiety_status status =
        world && growing_ranks ? host_total(world, &new_on_host, err) : MOIETY_OK;
    if (status) return status;
    int64_t failed_ranks =
        2 * new_on_host > machine_shared_memory() || !allocate(s, files, capacity);
    comm_sum(world, &failed_ranks, sizeof failed_ranks, "the memory check for a snapshot");
    if (failed_ranks) snapshot_free(s);
    return comm_status(world, err);
}

void snapshot_clear(snapshot *s)
{
    text_list_clear(&s->names);
    free(s->extents);
    text_list_clear(&s->other_ranks_files);
    json_object_put(s->indexes);
    *s = (snapshot){.memory = s->memory, .capacity = s->capacity};
}

void snapshot_free(snapshot *s)
{
    snapshot_clear(s);
    if (s->memory) munmap(s->memory, s->capacity);
    *s = (snapshot){0};
}

moiety_status snapshot_start_file(snapshot *s, const char *name, moiety_error *err)
{
    s->extents[s->names.count] = (range){(int64_t)s->used, 0};
    return text_list_add(&s->names, err, "%s", name);
}

void snapshot_grow(snapshot *s, size_t bytes)
{
    s->extents[s->names.count - 1].count += (int64_t)bytes;
    s->used += bytes;
}

static moiety_status write_chunks(snapshot *s, range extent, output_file *out, moiety_error *err)
{
    moiety_status status = MOIETY_OK;
    for (int64_t at = extent.begin; !status && at < range_end(extent); at += CHUNK) {
        const range chunk = range_overlap(extent, (range){at, CHUNK});
        status = output_write(out, s->memory + chunk.begin, (size_t)chunk.count, err);
        s->written += chunk.count;
        if (chunk.count == CHUNK) output_start_writeback(out);
    }
    return status;
}

static moiety_status write_file(snapshot *s, range extent, const char *path, moiety_error *err)
{
    output_file out = {0};
    char *unsynced = text_format("%s.part", path);
    moiety_status status = unsynced ? folder_make(path_parent(path).text, err) : FAIL_MEMORY(err);
    if (!status) status = output_create(&out, unsynced, err);
    if (!status) status = write_chunks(s, extent, &out, err);
    status = output_close(&out, status, err);
    if (!status) status = path_move(unsynced, path, err);
    free(unsynced);
    return status;
}

moiety_status snapshot_write(snapshot *s, const char *folder, moiety_error *err)
{
    moiety_status status = MOIETY_OK;
    for (size_t i = 0; !status && i < s->names.count; i++)
        status = write_file(s, s->extents[i], path_join(folder, s->names.items[i]).text, err);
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
    for (size_t i = s->other_ranks_files.count; i > 0; i--) {
        if (!path_exists(path_join(folder, s->other_ranks_files.items[i - 1]).text)) return false;
    }
    return true;
}
