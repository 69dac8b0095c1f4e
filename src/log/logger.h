/* Logs each step on rank 0: to metrics.jsonl, to TensorBoard, and as dead-expert warnings. */
#pragma once

#include "log/dead_experts.h"
#include "log/metrics.h"

/* A zeroed struct is a closed logger. */
typedef struct {
    output_file metrics, events;
    dead_expert_monitor monitor;
    int64_t reported_dead;    /* the number of dead experts in the last message */
    int64_t next_report_step; /* the first step at which there may be another message */
    int64_t report_interval;  /* in steps; each message doubles it */
} logger;

typedef struct {
    const char *folder;
    int64_t step; /* the step of the checkpoint that the run resumes from, or -1 */
    int64_t layers, experts;
    bool tensorboard;
} logger_options;

/* Opens the logs, and removes the steps after `options.step` from them. Close the logger even after
 * a failure. */
moiety_status logger_open(logger *l, logger_options options, text_list *notes, moiety_error *err);
void logger_close(logger *l);

/* Logs a step. `loads` holds its expert loads, [layers][experts]. Messages for the user are
 * appended to `notes`. If `is_last` is set, a change in the dead experts is reported at once. */
moiety_status logger_write(logger *l, const json_object *line, const int64_t *loads, bool is_last,
                           text_list *notes, moiety_error *err);

/* Replaces the last line of metrics.jsonl with `line`. `added` holds the step and the new fields,
 * which are sent to TensorBoard. */
moiety_status logger_replace_last(logger *l, const json_object *line, const json_object *added,
                                  moiety_error *err);
