/* Writing a store as safetensors files, in bounded memory. */
#pragma once

#include "formats/json.h"
#include "model/store.h"

/* Writes `<stem>.safetensors`, or shards of at most `shard_bytes` with an index, into `folder`; the
 * stem may start with a subfolder that exists. Which tensor lies in which file follows from the
 * catalog alone. Adds each tensor file's name and checksum to `checksums`. */
moiety_status write_tensors(const char *folder, const char *stem, const catalog *c,
                            const store *from, int64_t shard_bytes, json_t *checksums,
                            moiety_error *err);
