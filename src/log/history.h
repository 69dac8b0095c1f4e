/* A run's whole log in bounded memory. Steps fall into bins of equal width, and whenever those run
 * out, neighbours merge. A bin keeps its least and greatest value, so that no spike is lost. */
#pragma once

#include "base/file.h"
#include "base/progress.h"
#include "formats/json.h"
#include "log/dead_experts.h"
#include "log/entry.h"

typedef struct {
    double count, steps, sum, least, most; /* `steps` is the sum of their numbers */
} curve_bin;

/* All zero is an empty one. */
typedef struct {
    int64_t lines, first_step, last_step;
    int64_t bad_lines, first_bad_line;
    double latest[CURVE_COUNT]; /* NaN where there has been none */

    int64_t bin_width;
    curve_bin (*bins)[CURVE_COUNT];

    /* The loads have wider bins of their own, which are called frames. */
    int64_t frame_width, frame_room;
    int64_t *frames;        /* [frame_room][layers][experts] */
    int64_t *layer_numbers; /* [layers] */
    dead_expert_monitor dead_expert_monitor;
} history;

/* Lines that are no step's, or are out of order, are counted and passed over: as few as leave the
 * others in order. Free it even after a failure. */
moiety_status history_read(history *h, const input_file *log, progress_counter *bytes,
                           moiety_error *err);
void history_free(history *h);

static inline int64_t history_steps(const history *h)
{
    return h->lines - h->bad_lines;
}

/* Over all steps. */
curve_bin history_total(const history *h, curve c);

/* For each curve that has values, the lists `step`, `mean`, `least` and `most`. */
void history_put_curves(const history *h, json_object *object);

/* A list with each frame's steps `from` and `to`, and its `shares` [layers][experts], in
 * hundredths of an even share, rounded down. */
void history_add_frames(const history *h, json_object *list);
