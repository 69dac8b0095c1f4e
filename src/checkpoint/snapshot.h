/* A snapshot: in-memory copies of the tensor files that this rank writes. A background thread can
 * then write them without communicating with other ranks. */
#pragma once

#include "base/range.h"
#include "base/text.h"
#include "comm/comm.h"
#include "formats/json.h"

/* A zeroed struct is an empty snapshot. File names are relative to the checkpoint's folder. */
typedef struct {
    bool taken; /* whether the snapshot is in use; equal on all ranks */
    char *memory;
    size_t capacity, used;
    text_list names;             /* this rank's files, which are contiguous in `memory` */
    range *extents;              /* each file's bytes in `memory` */
    text_list other_ranks_files; /* on rank 0: the files that the other ranks write */
    json_object *indexes;        /* on rank 0: maps each index file's name to its content */
    _Atomic int64_t written;     /* the bytes written to disk so far */
} snapshot;

/* Allocates memory for this rank's files. It leaves `taken` false if any machine would need more
 * than half of its free memory. Collective, with the same status on all ranks. */
moiety_status snapshot_reserve(snapshot *s, moiety_comm *world, int64_t files, int64_t bytes,
                               moiety_error *err);

/* Discards the files but keeps the buffer for the next snapshot. In a virtual machine, page faults
 * on fresh memory can take longer than writing to the disk. */
void snapshot_clear(snapshot *s);
void snapshot_free(snapshot *s);

moiety_status snapshot_start_file(snapshot *s, const char *name, moiety_error *err);

/* Returns where the current file's next bytes go. */
static inline char *snapshot_end(const snapshot *s)
{
    return s->memory + s->used;
}

/* Adds the bytes that the caller has stored at snapshot_end to the current file. */
void snapshot_grow(snapshot *s, size_t bytes);

/* Writes and syncs this rank's files. A tensor file gets its final name only after it is synced. */
moiety_status snapshot_write(snapshot *s, const char *folder, moiety_error *err);

/* Returns whether all files of the other ranks exist under their final names, and so are synced.
 * Rank 0 only. */
bool snapshot_others_written(const snapshot *s, const char *folder);
