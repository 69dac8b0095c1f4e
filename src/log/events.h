/* The log once more, as TensorBoard's event files: one for each start of a run, and no step twice.
 */
#pragma once

#include "base/file.h"
#include "formats/json.h"

/* Drops the events after `step` from the folder's files, as metrics_open does with lines. */
moiety_status events_cut_back(const char *folder, int64_t step, moiety_error *err);

/* Creates the file for the steps after `step`. A TensorBoard that has shown later ones forgets
 * them.
 */
moiety_status events_open(output_file *events, const char *folder, int64_t step, moiety_error *err);

/* Each number of a line of the log becomes a scalar under its name. */
moiety_status events_write(output_file *events, const json_object *line, moiety_error *err);
