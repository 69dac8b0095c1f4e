/* All that rank 0 does with a step's figures: the log, TensorBoard's events, and remarks on dead
 * experts. */
#pragma once

#include "log/metrics.h"
#include "log/vigil.h"

/* All zero is a closed one. */
typedef struct {
    output_file metrics, events;
    vigil vigil;
    int64_t dead_told;          /* in the last remark */
    int64_t quiet_until, pause; /* each remark doubles the steps to the next */
} journal;

typedef struct {
    const char *folder;
    int64_t step; /* of the checkpoint that the run goes on from, or -1 */
    int64_t layers, experts;
    bool tensorboard;
} journal_request;

/* Close it even after a failure. */
moiety_status journal_open(journal *j, journal_request request, text_list *notes,
                           moiety_error *err);
void journal_close(journal *j);

/* `loads` is [layers][experts]. */
moiety_status journal_write(journal *j, const json_t *line, const int64_t *loads, bool is_last,
                            text_list *notes, moiety_error *err);

/* Puts `line` in the place of the log's last. `added` has its step and the fields that are new. */
moiety_status journal_replace_last(journal *j, const json_t *line, const json_t *added,
                                   moiety_error *err);
