/* Finding the small libraries that are loaded only when needed: those for MPI, CUDA and NCCL. */
#pragma once

#include "base/file.h"

/* The folder of the library or the program that this code is part of. */
file_path module_folder(void);

/* In that folder, or where libraries are installed beside it. It may not exist. */
file_path module_path(const char *name);
