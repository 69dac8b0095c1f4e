/* Recognizing unchanged data in a checkpoint whose data_version is below 4. */
#pragma once

#include "checkpoint/record.h"
#include "train/inputs.h"

/* Sets `*settings` to a copy of the record's settings. If their data.train describes the run's data
 * in the earlier way, it is replaced by that of `fingerprint`. Finding that out reads the whole
 * corpus. Release the copy even after a failure. */
moiety_status migrate_settings(json_object **settings, const checkpoint_record *record,
                               const run_inputs *in, const json_object *fingerprint,
                               moiety_error *err);
