/* Hard-linking the files of frozen weights from the previous checkpoint, instead of writing them
 * again. */
#pragma once

#include "base/text.h"
#include "checkpoint/tensor_files.h"
#include "comm/comm.h"

/* The last checkpoint that this job saved or loaded. Its frozen weights equal those in memory. */
typedef struct {
    file_path folder;
    const json_object *manifest; /* as it was saved or loaded; NULL if there is no checkpoint */
} previous_checkpoint;

/* Links each file of frozen weights into `folder`, and sets its `is_linked` on all ranks. A file is
 * linked if the previous checkpoint has a file with the same tensors that still matches its
 * checksum, and the file system allows the link. The caller must write all other files.
 *
 * Collective. On rank 0, it adds a note for each previous file that it finds damaged. */
moiety_status link_frozen_files(moiety_comm *world, const char *folder, tensor_file_list files,
                                const previous_checkpoint *previous, text_list *notes,
                                moiety_error *err);
