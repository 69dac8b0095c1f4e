/* Finding the small libraries that are loaded only when needed: those for MPI, CUDA and NCCL. */
#pragma once

#include "base/file.h"

/* Where they are installed, which is lib/moiety in any prefix. If there is no such folder, that of
 * the library or the program that this code is part of. */
file_path module_folder(void);

/* Beside this library or program, as in a build or a wheel, or else in that folder. It may not
 * exist. */
file_path module_path(const char *name);
