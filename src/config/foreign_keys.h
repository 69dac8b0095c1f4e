/* What other trainers call the settings of a run file. */
#pragma once

#include "base/error.h"

/* If `key` is another trainer's, in any section, appends what takes its place here to the message
 * and returns true. Case does not count, and a hyphen stands for an underscore. */
bool foreign_key_advise(const char *key, moiety_error *err);

/* The key of config.json that takes the place of `key`, or NULL if that is no such key. */
const char *foreign_config_key(const char *key);
