/* Tensors that a model's files hold beside the model that moiety computes, such as a vision tower.
 * They are copied bit for bit into whatever is saved, but see float_towers.h.
 *
 * They stay on disk. Their files are held open, so deleting or renaming those does no harm. A
 * change to their bytes is noticed when they are read. */
#pragma once

#include "checkpoint/listing.h"
#include "checkpoint/reader.h"
#include "checkpoint/tensor_files.h"

/* It is immutable, and shared by a reference count. NULL stands for no tensors. */
typedef struct carried_tensors carried_tensors;

/* Finds the carried tensors among a folder's weights, and checksums them. Collective, with the
 * same status on all ranks. `headers` may be NULL. `*out` is NULL after a failure. */
moiety_status carried_open(carried_tensors **out, const shared_headers *headers, const char *folder,
                           const model_spec *spec, moiety_comm *world, moiety_error *err);

/* Copies the carried tensors of a listing that is in memory. */
moiety_status carried_copy(carried_tensors **out, const listing *from, const model_spec *spec,
                           moiety_error *err);

carried_tensors *carried_share(carried_tensors *c);
void carried_release(carried_tensors *c);

/* Collective: refuses ranks whose carried tensors differ in names, types or shapes. */
moiety_status carried_agree(const carried_tensors *c, moiety_comm *world, moiety_error *err);

/* The order is by descending element size and then by name, however the files were split. */
int64_t carried_count(const carried_tensors *c);
stored_tensor carried_at(const carried_tensors *c, int64_t index);

/* Reads a range of a tensor's bytes. Read a tensor from start to end with one `sum`: the last call
 * fails if the tensor has changed. */
moiety_status carried_read(const carried_tensors *c, int64_t index, range bytes, void *to,
                           running_checksum *sum, moiety_error *err);

/* The source of a tensor_set that has carried tensors before those of another set. */
typedef struct {
    const carried_tensors *carried;
    tensor_set rest;
    int rank;
    running_checksum sum;
} carrying_set;

/* Puts the carried tensors at the start of `set`, in files of their own. `rank` is this process's
 * among the writers. `source` must outlive the set. */
void carried_prepend(tensor_set *set, carrying_set *source, const carried_tensors *c, int rank);

/* Holds each file by its hard link in a new checkpoint's folder, if it has one there. NFS cannot
 * remove a folder with an open file, so the checkpoint that a run resumed could not be pruned. */
void carried_follow_links(const carried_tensors *c, const char *folder);

/* Adds this rank's part of the carried tensors to a reader's checksums, since reader_load skips
 * them. The reader has the set `stem` in `folder`. */
moiety_status carried_add_checksums(const tensor_reader *r, const shared_headers *headers,
                                    const char *folder, const char *stem, const moiety_comm *world,
                                    moiety_error *err);
