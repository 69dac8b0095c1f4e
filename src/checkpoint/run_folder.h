/* A run's output folder: its checkpoints, the symlinks to the newest and the best one, and the lock
 * file.
 *
 * A folder named step-N is always complete: a checkpoint is written under another name, synced and
 * renamed, and it is renamed again before it is deleted. moiety never deletes or replaces a file
 * that it did not write. Rank 0 manages the folder, and the other ranks only add tensor files to a
 * checkpoint. Every rank accesses the folder through an open descriptor, so a job touches only the
 * folder that it locked. */
#pragma once

#include "base/file.h"
#include "base/held_folder.h"
#include "base/text.h"
#include "comm/comm.h"
#include "formats/json.h"

#define LATEST_NAME "latest"
#define BEST_NAME "best-valid"
#define METRICS_NAME "metrics.jsonl"
#define PARTIAL_NAME ".moiety-partial"   /* a checkpoint that is being written or deleted */
#define MESSAGES_NAME ".moiety-messages" /* exists while a stopped job finishes its save */

/* Returns the path of step-N in `folder`. */
file_path step_folder(const char *folder, int64_t step);
int64_t parse_step_name(const char *name); /* -1 unless it is the name of such a folder */
/* Returns an unused path such as damaged-step-N, for a checkpoint that is moved out of the way. */
file_path step_folder_prefixed(const char *folder, const char *prefix, int64_t step);

/* Returns the step that the symlink `link` in the folder points to, or -1. */
int64_t linked_step(const char *folder, const char *link);

static inline int64_t latest_step(const char *folder)
{
    return linked_step(folder, LATEST_NAME);
}

typedef struct {
    int64_t *steps; /* sorted from newest to oldest; the caller frees it */
    size_t count;
} step_list;

/* Lists the steps of all entries named step-N, without checking that they are checkpoints. */
moiety_status list_steps(step_list *list, const char *folder, moiety_error *err);
bool step_list_has(step_list list, int64_t step);

/* The checkpoint with the lowest validation loss. */
typedef struct {
    int64_t step; /* -1 if there is no best checkpoint */
    double loss;  /* infinity if the loss is unknown */
} best_checkpoint;

/* An open output folder. A zeroed struct is a closed folder. */
typedef struct {
    held_folder dir;
    moiety_comm *world;
    file_lock lock;
    short_text signature; /* this job's signature in the lock file, or empty */
    /* The newest checkpoint's step when the folder was opened, even if it is damaged, or -1. */
    int64_t found;
    /* The step of the newest checkpoint that is not known to be damaged, or -1. */
    int64_t newest;
    best_checkpoint best; /* valid only on rank 0 */
    /* The last checkpoint that this job saved or loaded. The next save hard-links its frozen
     * weights. The manifest is NULL if there is no such checkpoint. */
    int64_t previous_step;
    json_object *previous_manifest;
} run_folder;

/* Returns the folder's path for system calls. Pass any message that contains it through
 * held_folder_rewrite_message. */
static inline const char *run_folder_path(const run_folder *f)
{
    return held_folder_path(&f->dir);
}

/* Finds the newest checkpoint, without changing the folder, which need not exist. It fails if
 * another job is running there, or if files that moiety did not write use the names that it needs.
 *
 * Collective. Close `f` even after a failure. */
moiety_status run_folder_open(run_folder *f, const char *path, moiety_comm *world,
                              moiety_error *err);
void run_folder_close(run_folder *f);

/* Records that the job has saved or loaded this checkpoint. It keeps a copy of the manifest. */
void run_folder_set_previous(run_folder *f, int64_t step, const json_object *manifest);

/* Treats the newest checkpoint as damaged, and sets `f->newest` to the one before it. It does not
 * change the folder. Collective. */
moiety_status run_folder_skip_newest(run_folder *f, moiety_error *err);

/* Creates the folder and takes its lock file, which marks it as a run's folder. Rank 0 only. */
moiety_status run_folder_claim(run_folder *f, moiety_error *err);

/* Prepares for training up to `last_step`: renames the skipped checkpoints to damaged-step-N, with
 * a note for each, and deletes what an interrupted save left. Call it on rank 0, after
 * run_folder_claim. */
moiety_status run_folder_clean_up(run_folder *f, int64_t last_step, text_list *notes,
                                  moiety_error *err);

/* The lock file starts with the signature of the job that last wrote to the folder. On a file
 * system without locks, a job detects another job by a changed signature. */
enum { SIGNATURE_BYTES = 17 };

/* Writes this job's signature to the lock file. Rank 0 calls it before the job writes anything. */
moiety_status run_folder_sign(run_folder *f, moiety_error *err);

/* Fails if the folder has been deleted, or another job has taken it over. Rank 0 only. */
moiety_status run_folder_check_owner(const run_folder *f, moiety_error *err);

/* Points `latest` at the step `newest` and, unless `best` is -1, `best-valid` at the step `best`,
 * and syncs the folder. A `best-valid` that the user created is left alone. Rank 0 only. */
moiety_status run_folder_point_links(const run_folder *f, int64_t newest, int64_t best,
                                     moiety_error *err);

/* Points `best-valid` at `f->best`, or removes the symlink if there is no best checkpoint. Rank 0
 * only. */
moiety_status run_folder_repair_best(const run_folder *f, moiety_error *err);

/* Returns whether `best-valid` exists but is not a symlink to a checkpoint in this folder. */
bool run_folder_has_foreign_best(const run_folder *f);

/* Fails if `path` is inside a checkpoint, because the run may prune that checkpoint. */
moiety_status refuse_inside_checkpoint(const char *path, moiety_error *err);
