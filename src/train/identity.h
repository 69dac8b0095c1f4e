/* A run's identity: everything that decides its result, and nothing that does not. It is saved as
 * the `settings` of trainer.json, and a run only resumes with the same. */
#pragma once

#include "train/inputs.h"

/* `start` is the fingerprint of the starting weights, "random", or NULL when they are gone. */
moiety_status identity_make(json_t **out, const moiety_run *run, const run_inputs *in,
                            const char *start, moiety_error *err);

/* Refuses, listing the differences. Takes over from `saved` what `identity` could not know. */
moiety_status identity_check(json_t *identity, json_t *saved, const char *checkpoint,
                             moiety_error *err);
