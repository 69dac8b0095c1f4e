/* Refusing paths with shell syntax that no shell has expanded. */
#pragma once

#include "base/error.h"

/* Refuses a path or a glob with $NAME, ${...}, $(...) or a leading ~, unless a file or folder of
 * literally that name exists. The message starts with the path. */
moiety_status refuse_unexpanded(const char *path, moiety_error *err);
