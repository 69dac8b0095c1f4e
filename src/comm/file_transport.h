/* A transport that passes messages as files in a shared folder. It is slow, but it still works
 * after MPI and the launcher have ended. */
#pragma once

#include "comm/transport.h"

/* The folder must exist and be empty. Once it is removed, every wait fails. Returns NULL if it is
 * out of memory. */
transport *file_transport_open(const char *folder, int rank, int size);
