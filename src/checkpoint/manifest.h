/* A checkpoint's manifest: a JSON object with the size and the checksum of each of its files, under
 * its path from the checkpoint's folder. A file that does not match is MOIETY_DAMAGED, with a
 * message that leaves the mend to the caller. */
#pragma once

#include "checkpoint/file_sum.h"
#include "formats/json.h"

void manifest_put(json_object *manifest, const char *name, file_facts facts);

/* Reads and adds the files that it does not list yet, except hidden ones. */
moiety_status manifest_complete(json_object *manifest, const char *folder, moiety_error *err);

/* Whether a name is that of one of `stem`'s tensor files, or of their index. NULL matches all. */
bool name_has_stem(const char *name, const char *stem);

/* Of the files with that stem: 0 if there is none. */
int64_t manifest_bytes(json_object *manifest, const char *stem);

moiety_status manifest_compare(const json_object *manifest, const char *folder, const char *name,
                               uint64_t sum, moiety_error *err);

typedef struct {
    const char *stem;         /* only its files; NULL: all */
    bool skims;               /* takes a tensor file's size as enough */
    const moiety_comm *world; /* whose ranks each take some of the files, and tell nobody */
    progress_counter *progress;
} verification;

moiety_status manifest_verify_file(const json_object *manifest, const char *folder,
                                   const char *name, verification how, moiety_error *err);

/* Stops at the first that fails. */
moiety_status manifest_verify(json_object *manifest, const char *folder, verification how,
                              moiety_error *err);
