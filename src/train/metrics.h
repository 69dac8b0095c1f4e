/* metrics.jsonl: a line for each step, and no step twice. */
#pragma once

#include "base/file.h"
#include "base/text.h"
#include "formats/json.h"

/* Opens the log of a run whose checkpoint is at `step` (-1: none), dropping any later lines, which
 * the run is about to write again. A log from before the first checkpoint is set aside instead,
 * with a note. */
moiety_status metrics_open(output_file *log, const char *folder, int64_t step, text_list *notes,
                           moiety_error *err);

moiety_status metrics_write(output_file *log, const json_t *line, moiety_error *err);

/* JSON has no NaN or infinity, so those become null. */
json_t *metrics_number(double value);
