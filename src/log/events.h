/* Writes the metrics as TensorBoard event files. Each start of a run has its own file, and no step
 * appears twice. */
#pragma once

#include "base/file.h"
#include "formats/json.h"

/* Removes the events after `step` from the folder's files, as metrics_open does with log lines. */
moiety_status events_truncate(const char *folder, int64_t step, moiety_error *err);

/* Creates the file for the steps after `step`. Its first events tell a running TensorBoard to
 * discard any later steps that it has loaded. */
moiety_status events_open(output_file *events, const char *folder, int64_t step, moiety_error *err);

/* Writes each number in a line of the metrics log as a scalar with the same name. */
moiety_status events_write(output_file *events, const json_object *line, moiety_error *err);
