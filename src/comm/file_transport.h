/* Messages between ranks as files in a folder that they share. It is slow, but needs no MPI and no
 * launcher, and so serves processes that have outlived both. */
#pragma once

#include "comm/transport.h"

/* The folder must exist and be empty. Once it is removed, every wait fails. NULL without memory. */
transport *file_transport_open(const char *folder, int rank, int size);
