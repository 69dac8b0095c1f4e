/* A run's identity: everything that decides its result, and nothing that does not. It is saved as
 * the `settings` of trainer.json, and a run resumes with no other unless it is told to. */
#pragma once

#include "train/inputs.h"

/* All but the starting weights. */
json_object *config_fingerprint_make(const moiety_run *run, const run_inputs *in);

/* `start` is their fingerprint, or "random". Leave this out when they are gone. */
void config_fingerprint_set_start(json_object *config_fingerprint, const char *start);
void config_fingerprint_take_start(json_object *config_fingerprint, const json_object *saved);

/* A copy with the validation data too, which may change between runs but not between ranks. */
json_object *config_fingerprint_for_ranks(json_object *config_fingerprint, const run_inputs *in);

/* Lists the differences from a saved identity in `changes`, and refuses them unless it `accepts`
 * them and the tensors still fit. Takes over from `saved` what `identity` could not know. */
moiety_status config_fingerprint_check(json_object *config_fingerprint, json_object *saved,
                                       const char *source, bool accepts, text_list *changes,
                                       moiety_error *err);

/* The sequences in an epoch of a run by epochs, from its saved settings; 0 if they do not tell. */
int64_t config_fingerprint_epoch_sequences(const json_object *saved);
