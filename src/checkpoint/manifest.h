/* A checkpoint's manifest: a JSON object that maps each file's relative path to its size and
 * checksum.
 *
 * A file that does not match its entry gives MOIETY_DAMAGED. The caller appends the advice on what
 * to do. */
#pragma once

#include "checkpoint/file_checksum.h"
#include "formats/json.h"

void manifest_put(json_object *manifest, const char *name, file_checksum file);

/* Adds an entry for every file in the folder that is not hidden and has no entry yet. */
moiety_status manifest_add_missing(json_object *manifest, const char *folder, moiety_error *err);

/* Returns whether `name` is a tensor file or the index of the tensor set `stem`. A NULL stem
 * matches every name. */
bool name_has_stem(const char *name, const char *stem);

/* Returns the total size of the files that match `stem`, or 0 if there are none. */
int64_t manifest_bytes(json_object *manifest, const char *stem);

/* Compares a checksum that the caller has computed with the manifest's entry for `name`. */
moiety_status manifest_compare(const json_object *manifest, const char *folder, const char *name,
                               uint64_t sum, moiety_error *err);

typedef struct {
    /* Only files that match this stem are verified. NULL matches all files. */
    const char *stem;
    bool size_only; /* verifies only the size of a tensor file */
    /* If set, the files are divided among its ranks. The caller must combine the ranks'
     * statuses. */
    const moiety_comm *world;
    progress_counter *progress;
} verification;

moiety_status manifest_verify_file(const json_object *manifest, const char *folder,
                                   const char *name, verification options, moiety_error *err);

/* Verifies the manifest's files, and stops at the first that fails. */
moiety_status manifest_verify(json_object *manifest, const char *folder, verification options,
                              moiety_error *err);
