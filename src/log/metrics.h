/* Writes and reads metrics.jsonl, which has exactly one line for each step. */
#pragma once

#include "checkpoint/run_folder.h"
#include "formats/json.h"

#define LOADS_FIELD "expert_load"
#define LAYERS_FIELD "expert_layers" /* the MoE layers' indices, if some layers are dense */

/* Opens the log of a run that resumes from `step`, or -1 for a new run. The lines after that step
 * are removed, since the run will write them again. A log with no line to keep is renamed instead,
 * and a message in `notes` says so. */
moiety_status metrics_open(output_file *log, const char *folder, int64_t step, text_list *notes,
                           moiety_error *err);

moiety_status metrics_write(output_file *log, const json_object *line, moiety_error *err);

/* Makes a JSON number for the log. JSON has no NaN or infinity, so those become null. */
json_object *metrics_number(double value);

/* Receives a line without its line end. `next` is the offset of the following line in the file. */
typedef moiety_status line_callback(void *user, text_span line, int64_t next, moiety_error *err);

/* Returns the last record in a line. That is the whole line, unless a record was appended to an
 * incomplete line after a crash. */
text_span metrics_last_record(text_span line);

/* Parses a line into an object, or leaves `*fields` NULL. The matrix under LOADS_FIELD is most of a
 * line, and json-c would allocate each count. So it is parsed as null, and `*loads` is its text. */
moiety_status metrics_parse(json_object **fields, text_span *loads, text_span line);

/* Returns a field of a parsed line as a number. `true` gives 1. A field that is missing or of
 * another type gives NaN. */
double metrics_value(const json_object *fields, const char *name);

/* Calls `on_line` for each complete line that the file had when it was opened. A run may still be
 * appending to it. */
moiety_status metrics_read(const input_file *log, line_callback *on_line, void *user,
                           moiety_error *err);
