/* Finding a model by its name in the local cache of the Hugging Face hub. Nothing is downloaded. */
#pragma once

#include "base/file.h"

/* If `path` does not exist and is the name of a cached model, returns the snapshot folder of that
 * model's main branch. Otherwise it returns `path`. */
file_path hub_resolve(const char *path);

/* Like hub_resolve, for a branch, a tag or a commit. */
file_path hub_resolve_at(const char *path, const char *ref);

/* Returns the revision that refs/main names in a repository's folder, which is empty if there is
 * none. */
file_path hub_main_revision(const char *repository);

/* Appends the `hf download` command to the message, if the missing `path` looks like a model's name
 * or is inside the cache. */
void hub_append_fix(const char *path, moiety_error *err);
