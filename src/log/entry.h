/* One line of metrics.jsonl, read for plotting. */
#pragma once

#include "base/buffer.h"
#include "formats/json.h"

/* Fields of the log, and from CURVE_CHOICES on, what follows from its loads. */
typedef enum {
    CURVE_LOSS,
    CURVE_VALID_LOSS,
    CURVE_EMA_VALID_LOSS,
    CURVE_ACCURACY,
    CURVE_VALID_ACCURACY,
    CURVE_EMA_VALID_ACCURACY,
    CURVE_BALANCE_LOSS,
    CURVE_Z_LOSS,
    CURVE_GRAD_NORM,
    CURVE_LR,
    CURVE_TOKENS,
    CURVE_TOKENS_PER_S,
    CURVE_DROPPED,
    CURVE_SKIPPED,
    CURVE_CHOICES, /* over all layers */
    CURVE_BUSIEST, /* the load of any layer's busiest expert, in even shares */
    CURVE_DEAD,
    CURVE_COUNT,
} curve;

const char *curve_name(curve c);

/* All zero is a new one, which can take one line after another. Free it with entry_free. */
typedef struct {
    int64_t step;
    double values[CURVE_COUNT]; /* NaN where there is none */
    int64_t layers, experts;    /* 0 if the line has no loads */
    byte_buffer loads;          /* int64_t [layers][experts] */
    json_object *fields;        /* the parsed line, without its loads */
} log_entry;

/* False if the line is not a step's, or if `loads` has failed. CURVE_DEAD is left to the caller. */
bool entry_read(log_entry *entry, text_span line);
void entry_free(log_entry *entry);

/* Writes the model's number for each of the loads' layers. */
void entry_number_layers(const log_entry *entry, int64_t *numbers);

static inline const int64_t *entry_loads(const log_entry *entry)
{
    return (const void *)entry->loads.bytes;
}
