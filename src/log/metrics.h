/* metrics.jsonl: a line for each step, and no step twice. */
#pragma once

#include "checkpoint/run_folder.h"
#include "formats/json.h"

#define LOADS_FIELD "expert_load"
#define LAYERS_FIELD "expert_layers" /* whose loads they are, if some layer has none */

/* Opens the log of a run whose checkpoint is at `step` (-1: none), dropping any later lines, which
 * the run is about to write again. A log from before the first checkpoint is set aside instead,
 * with a note. */
moiety_status metrics_open(output_file *log, const char *folder, int64_t step, text_list *notes,
                           moiety_error *err);

moiety_status metrics_write(output_file *log, const json_object *line, moiety_error *err);

/* JSON has no NaN or infinity, so those become null. */
json_object *metrics_number(double value);

/* Hears a line, without its end, and the offset of the next one. */
typedef moiety_status line_receiver(void *user, text_span line, int64_t next, moiety_error *err);

/* A line that was torn and then written on has a whole record at its end. This is the part from the
 * last start of a record on, or else all of the line. */
text_span metrics_last_record(text_span line);

/* Parses a line into an object, or leaves `*fields` NULL. The matrix under LOADS_FIELD is most of a
 * line, and json-c would allocate each count. So it becomes null, and `*loads` is its text. */
moiety_status metrics_parse(json_object **fields, text_span *loads, text_span line);

/* A field of a parsed line as a number: true is 1, and any other value, or none, is NaN. */
double metrics_value(const json_object *fields, const char *name);

/* Goes through the whole lines that the file had when it was opened. A run may be adding more. */
moiety_status metrics_read(const input_file *log, line_receiver *receive, void *user,
                           moiety_error *err);
