/* Paths that were written for a shell to expand, and that no shell has seen. */
#pragma once

#include "base/error.h"

/* Refuses a path or a glob with $NAME, ${...}, $(...) or a leading ~, unless a file or folder of
 * that very name exists. The message starts with the path. */
moiety_status refuse_unexpanded(const char *path, moiety_error *err);
