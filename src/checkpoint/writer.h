/* Writing sets of tensors as safetensors files, in bounded memory. */
#pragma once

#include "base/range.h"
#include "checkpoint/snapshot.h"
#include "formats/safetensors.h"
#include "model/param_table.h"

/* Of the files that a run saves. */
#define USUAL_FILE_BYTES ((int64_t)1 << 30)

typedef struct tensor_set tensor_set;
struct tensor_set {
    const char *stem; /* may start with a subfolder */
    int64_t count;
    void *source;
    /* The name may lie in `room`. */
    stored_tensor (*describe)(const tensor_set *set, int64_t index, tensor_name *room);
    /* Called on every rank. Those bytes of the tensor are to be at `to` on the rank `writer` after
     * the next comm_complete. They are whole numbers, and at most WRITER_PIECE. */
    moiety_status (*bring)(const tensor_set *set, int64_t index, range bytes, int writer, void *to,
                           moiety_error *err);
};

enum { WRITER_PIECE = 2 << 20 };

/* Writes each set into `folder`, which it makes, as `<stem>.safetensors`, or as files of at most
 * `file_bytes` with an index. A larger tensor has a file to itself. Which tensor lies in which file
 * follows from their names and sizes alone. Adds the tensor files to the manifest.
 *
 * Collective, with the same status on all ranks. Syncs the files, but not the folders. With
 * `later`, and if memory allows, it touches no file and leaves them all in that snapshot. */
moiety_status write_tensors(moiety_comm *world, const char *folder, const tensor_set *sets,
                            int set_count, int64_t file_bytes, json_object *manifest,
                            snapshot *later, moiety_error *err);
