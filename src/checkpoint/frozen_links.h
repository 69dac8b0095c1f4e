/* Hard-linking the files of frozen weights from an earlier checkpoint, in place of writing them
 * again. */
#pragma once

#include "checkpoint/tensor_files.h"
#include "comm/comm.h"

/* A checkpoint whose frozen weights are known to be the run's: one that this job saved or loaded.
 */
typedef struct {
    file_path folder;
    const json_object *manifest; /* as it was then; NULL: there is no such checkpoint */
} earlier_checkpoint;

/* Collective. Links each file of frozen weights into `folder`, and marks it on all ranks, if the
 * earlier checkpoint has a file with the same tensors that still matches its checksum, and the file
 * system allows the link. Any other file is left to be written. */
void link_frozen_files(moiety_comm *world, const char *folder, tensor_file_list files,
                       const earlier_checkpoint *earlier);
