/* Adding a checkpoint to a run's folder, so that a failure or a kill at any moment loses none.
 *
 * The files are written and synced, the folder is renamed, `latest` moves to it, and only then are
 * older ones removed. All of that can go on behind the training, from a snapshot. */
#pragma once

#include "checkpoint/checkpoint.h"
#include "checkpoint/prune.h"

#include <pthread.h>

/* What it points to must stay until the save is settled; only the tensors' values may change. */
typedef struct {
    run_folder *folder;
    run_state state;
    output_file *log;         /* is synced first, so that no checkpoint is ahead of it */
    output_file *events;      /* TensorBoard's, synced with the log if it is open */
    checkpoints_to_keep keep; /* whose `newest` and `best` are filled in later */
    best_checkpoint best;     /* once this one is there */
} save_request;

typedef struct {
    moiety_status status;
    moiety_error cause;
} outcome;

/* A save on its way. All zero is none. */
typedef struct {
    bool under_way, has_thread;
    save_request request;
    json_object *manifest;
    snapshot files;
    pthread_t thread;
    _Atomic int stage;  /* how far the thread is */
    _Atomic int signal; /* what it has been told */
    outcome written, renamed, announced;
    text_list notes;
} commit;

/* Collective, with none under way. With `behind` and enough memory it only takes a snapshot, and
 * the rest goes on by itself. Otherwise it writes the tensors, and the rest is done in settling. */
moiety_status commit_start(commit *c, const save_request *request, bool is_async,
                           moiety_error *err);

/* Collective: ends the save that is under way, if there is one, and makes it the folder's newest.
 * Unless it `waits`, it does so only if the save is over or has failed. Rank 0 may get notes. */
moiety_status commit_finish(commit *c, bool waits, text_list *notes, moiety_error *err);

/* Lets this rank's part of a save come to its end, with no message, and tells how that part went.
 */
moiety_status commit_leave(commit *c, moiety_error *err);

/* The same with no report, and frees the memory that is kept between snapshots. */
void commit_free(commit *c);
