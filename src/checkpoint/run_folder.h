/* A run's output folder: its checkpoints, the link to the newest, and the lock.
 *
 * A folder named step-N is always whole: it is written under another name, synced and renamed, and
 * renamed again before it is removed. Nothing is removed or replaced that this program did not
 * write. Rank 0 looks after the folder; the others only add tensor files to a checkpoint. */
#pragma once

#include "base/file.h"
#include "checkpoint/checkpoint.h"

#define PARTIAL_NAME ".moiety-partial" /* a checkpoint on its way in or out */

/* All zero is a closed one. */
typedef struct {
    char *path;
    moiety_comm *world;
    bool locked;
    int lock;
    int64_t newest; /* the step of the newest checkpoint, or -1 */
} run_folder;

/* Collective: looks at the folder, which need not exist, and changes nothing. Refuses one in which
 * another job is running, or where files of someone else's are in the way. Close it even after a
 * failure. */
moiety_status run_folder_open(run_folder *f, const char *path, moiety_comm *world,
                              moiety_error *err);
void run_folder_close(run_folder *f);

/* For rank 0: makes the folder, marks it as a run's, and clears what an interrupted save left. */
moiety_status run_folder_claim(run_folder *f, moiety_error *err);

file_path run_folder_checkpoint(const run_folder *f, int64_t step);

/* Collective: writes a checkpoint, moves `latest` to it, and only then removes all but the newest
 * `keep` (0: keeps all). */
moiety_status run_folder_save(run_folder *f, const checkpoint_contents *contents, int64_t keep,
                              moiety_error *err);

/* The folder that holds a model: `path` itself, or its `latest` if it is a run's output folder. */
moiety_status find_model_folder(file_path *folder, const char *path, moiety_error *err);
