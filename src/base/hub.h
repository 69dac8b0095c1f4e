/* Finding a model by its name in the local cache of the Hugging Face hub. Nothing is downloaded. */
#pragma once

#include "base/file.h"

/* `path` itself if there is such a thing, or if it is no name of a cached model. Otherwise the
 * folder of that model's main branch. */
file_path hub_resolve(const char *path);

/* If a path that was not found could be a model's name, or lies in the cache, adds how to download
 * that model to the message. */
void hub_append_fix(const char *path, moiety_error *err);
