/* Computing the checksum of a run's initial weights, for the config fingerprint. */
#pragma once

#include "checkpoint/reader.h"

/* Collective: computes the checksum of all the weights in this rank's reader. Ranks that read the
 * same files split the work, so each distinct copy of the model is read once. */
moiety_status weights_checksum(uint64_t *sum, const tensor_reader *r, moiety_comm *world,
                               moiety_error *err);
