/* Writing stores as safetensors files, in bounded memory. */
#pragma once

#include "formats/json.h"
#include "model/store.h"

typedef struct {
    char stem[64]; /* may start with a subfolder that exists */
    const store *from;
} tensor_set;

/* Writes each set into `folder` as `<stem>.safetensors`, or as files of at most `file_bytes` with
 * an index. Which tensor lies in which file follows from the catalog alone. Adds each tensor file's
 * name and checksum to `checksums`.
 *
 * Collective, with the same status on all ranks. */
moiety_status write_tensors(const char *folder, const tensor_set *sets, int set_count,
                            int64_t file_bytes, json_t *checksums, moiety_error *err);
