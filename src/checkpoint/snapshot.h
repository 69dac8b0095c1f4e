/* A checkpoint's tensor files in their writers' memory, so that they can be written later, by a
 * thread that exchanges no message. */
#pragma once

#include "base/range.h"
#include "base/text.h"
#include "comm/comm.h"
#include "formats/json.h"

/* All zero is none. Names are from the checkpoint's folder. */
typedef struct {
    bool taken; /* alike on all ranks */
    char *memory;
    size_t room, used;
    text_list names; /* of this rank's files, which lie end to end */
    range *places;
    text_list others;        /* on rank 0: the names of the other ranks' */
    json_object *indexes;    /* on rank 0: by their names */
    _Atomic int64_t written; /* bytes so far */
} snapshot;

/* Collective, with the same status on all ranks: makes room for this rank's files. It leaves
 * `taken` false if any machine would have to give more than half of its free memory. */
moiety_status snapshot_reserve(snapshot *s, moiety_comm *world, int64_t files, int64_t bytes,
                               moiety_error *err);

/* Forgets the files, and keeps their memory for the next ones: in a virtual machine, touching fresh
 * memory can take longer than writing to the disk. */
void snapshot_empty(snapshot *s);
void snapshot_free(snapshot *s);

moiety_status snapshot_start_file(snapshot *s, const char *name, moiety_error *err);

/* Where the latest file goes on, and the count of what has been put there. */
static inline char *snapshot_end(const snapshot *s)
{
    return s->memory + s->used;
}

void snapshot_grow(snapshot *s, size_t bytes);

/* Writes and syncs this rank's files. A tensor file gets its name only once it is synced. */
moiety_status snapshot_write(snapshot *s, const char *folder, moiety_error *err);

/* Tells rank 0, by their names, whether the other ranks have synced all of theirs. */
bool snapshot_others_written(const snapshot *s, const char *folder);
