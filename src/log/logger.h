/* All that rank 0 does with a step's figures: the log, TensorBoard's events, and remarks on dead
 * experts. */
#pragma once

#include "log/dead_experts.h"
#include "log/metrics.h"

/* All zero is a closed one. */
typedef struct {
    output_file metrics, events;
    dead_expert_monitor dead_expert_monitor;
    int64_t dead_told;          /* in the last remark */
    int64_t quiet_until, pause; /* each remark doubles the steps to the next */
} logger;

typedef struct {
    const char *folder;
    int64_t step; /* of the checkpoint that the run goes on from, or -1 */
    int64_t layers, experts;
    bool tensorboard;
} logger_request;

/* Close it even after a failure. */
moiety_status logger_open(logger *j, logger_request request, text_list *notes, moiety_error *err);
void logger_close(logger *j);

/* `loads` is [layers][experts]. */
moiety_status logger_write(logger *j, const json_object *line, const int64_t *loads, bool is_last,
                           text_list *notes, moiety_error *err);

/* Puts `line` in the place of the log's last. `added` has its step and the fields that are new. */
moiety_status logger_replace_last(logger *j, const json_object *line, const json_object *added,
                                  moiety_error *err);
