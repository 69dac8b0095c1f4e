/* Suggests the run file's equivalent for a key from another trainer. */
#pragma once

#include "base/error.h"

/* If `key` belongs to another trainer, in any section, appends moiety's equivalent to the error
 * message and returns true. The comparison ignores case, and treats a hyphen as an underscore. */
bool foreign_key_suggest(const char *key, moiety_error *err);

/* Returns the config.json key that is equivalent to another trainer's `key`, or NULL if there is
 * none. */
const char *foreign_config_key(const char *key);
