/* A run's output folder: its checkpoints, the links to the newest and the best, and the lock.
 *
 * A checkpoint is whole for as long as it is named step-N: it is written under another name, synced
 * and renamed, and renamed again before it is removed. Nothing is removed or replaced that this
 * program did not write. Rank 0 looks after the folder; the others only add tensor files to a
 * checkpoint. Every rank holds the folder open, so a job touches only the folder that it locked. */
#pragma once

#include "base/file.h"
#include "base/held_folder.h"
#include "base/text.h"
#include "comm/comm.h"
#include "formats/json.h"

#define LATEST_NAME "latest"
#define BEST_NAME "best-valid"
#define METRICS_NAME "metrics.jsonl"
#define PARTIAL_NAME ".moiety-partial"   /* a checkpoint on its way in or out */
#define MESSAGES_NAME ".moiety-messages" /* is there while a stopped job finishes its save */

/* The path of step-N in `folder`, with a word and a hyphen before it for one that is set aside. */
file_path step_folder(const char *folder, int64_t step);
file_path step_folder_aside(const char *folder, const char *word, int64_t step);

/* The step that a link in the folder names, or -1. */
int64_t linked_step(const char *folder, const char *link);

static inline int64_t latest_step(const char *folder)
{
    return linked_step(folder, LATEST_NAME);
}

typedef struct {
    int64_t *steps; /* newest first; free it */
    size_t count;
} step_list;

/* Of all that is named like a checkpoint, whatever it holds. */
moiety_status list_steps(step_list *list, const char *folder, moiety_error *err);
bool step_list_has(step_list list, int64_t step);

/* The checkpoint with the lowest validation loss. */
typedef struct {
    int64_t step; /* -1: none */
    double loss;  /* infinite if it is not known */
} best_checkpoint;

/* All zero is a closed one. */
typedef struct {
    held_folder place;
    moiety_comm *world;
    file_lock lock;
    short_text signature; /* of this job in the lock file, or empty */
    int64_t found;        /* the step of the newest checkpoint, whole or not, on opening; or -1 */
    int64_t newest;       /* of the newest that is not known to be damaged, or -1 */
    best_checkpoint best; /* only rank 0 knows it */
    /* The last checkpoint that this job saved or loaded, which has its frozen weights. The manifest
     * is NULL if there is none. */
    int64_t own_step;
    json_object *own_manifest;
} run_folder;

/* For system calls. Pass a message that has it through held_folder_reword. */
static inline const char *run_folder_path(const run_folder *f)
{
    return held_folder_path(&f->place);
}

/* Collective: looks at the folder, which need not exist, and changes nothing. Refuses one in which
 * another job is running, or where files of someone else's are in the way. Close it even after a
 * failure. */
moiety_status run_folder_open(run_folder *f, const char *path, moiety_comm *world,
                              moiety_error *err);
void run_folder_close(run_folder *f);

/* Records that the job has saved or loaded this checkpoint. It keeps a copy of the manifest. */
void run_folder_set_own(run_folder *f, int64_t step, const json_object *manifest);

/* Collective: takes the newest checkpoint for damaged, and the one before it for the newest. It
 * changes nothing yet. */
moiety_status run_folder_skip_newest(run_folder *f, moiety_error *err);

/* For rank 0: makes the folder, and marks it as a run's. */
moiety_status run_folder_claim(run_folder *f, moiety_error *err);

/* For rank 0 after that, before a run up to `last_step`: sets aside the checkpoints that were
 * passed over, with notes, and clears what an interrupted save left. */
moiety_status run_folder_tidy(run_folder *f, int64_t last_step, text_list *notes,
                              moiety_error *err);

/* The lock file starts with the signature of the job that last wrote in the folder. That tells a
 * job of another on a file system that has no locks. */
enum { SIGNATURE_BYTES = 17 };

/* For rank 0 of a job that is going to write. */
moiety_status run_folder_sign(run_folder *f, moiety_error *err);

/* For rank 0: fails if the folder has been deleted, or another job has taken it. */
moiety_status run_folder_check_owner(const run_folder *f, moiety_error *err);

/* For rank 0: makes `latest` name the checkpoint of the step `newest`, and `best-valid` that of
 * `best` unless that is -1, durably. A `best-valid` that is the user's own stays. */
moiety_status run_folder_point_links(const run_folder *f, int64_t newest, int64_t best,
                                     moiety_error *err);

/* For rank 0: makes `best-valid` name the folder's `best`, or removes the link if there is none. */
moiety_status run_folder_repair_best(const run_folder *f, moiety_error *err);

/* Whether something lies at `best-valid` that is not a link to a checkpoint of this folder. */
bool run_folder_has_foreign_best(const run_folder *f);

/* Refuses a path inside a checkpoint, since its run may remove that. */
moiety_status refuse_inside_checkpoint(const char *path, moiety_error *err);
