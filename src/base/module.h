/* Finding the small libraries that are loaded only when needed: those for MPI, CUDA and NCCL. */
#pragma once

#include "base/file.h"

/* The folder in which modules are installed: lib/moiety under the prefix. If that does not exist,
 * it is the folder of the library or program that contains this code. */
file_path module_folder(void);

/* The path of a module: beside this library or program, as in a build tree or a wheel, or else in
 * module_folder(). The file may not exist. */
file_path module_path(const char *name);
