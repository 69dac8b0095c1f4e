/* Writing sets of tensors as safetensors files, in bounded memory. */
#pragma once

#include "checkpoint/frozen_links.h"
#include "checkpoint/snapshot.h"

/* The largest file that a run saves, unless one tensor is larger. */
#define DEFAULT_SHARD_BYTES ((int64_t)1 << 30)

typedef struct {
    int64_t shard_bytes;
    /* For an async save, or NULL. If memory allows, the files go into this snapshot and not to
     * disk. */
    snapshot *snapshot;
    previous_checkpoint previous; /* the source of hard links to frozen weights, if any */
    text_list *notes;             /* must be set if there is a previous checkpoint */
} write_options;

/* Writes each set into `folder`, which it creates, as one file or as several with an index. Adds
 * the tensor files to rank 0's manifest, and those of frozen weights to every rank's. It syncs the
 * files, but not the folders.
 *
 * Collective, with the same status on all ranks. */
moiety_status write_tensors(moiety_comm *world, const char *folder, const tensor_set *sets,
                            int set_count, const write_options *options, json_object *manifest,
                            moiety_error *err);
