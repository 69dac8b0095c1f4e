/* The fingerprint of a run's starting weights. */
#pragma once

#include "checkpoint/reader.h"

/* Collective: the fingerprint of all the weights that this rank's reader has. Ranks that read the
 * very same files share the work, so each distinct copy of the model is read once. */
moiety_status start_fingerprint(uint64_t *fingerprint, const tensor_reader *r, moiety_comm *world,
                                moiety_error *err);
