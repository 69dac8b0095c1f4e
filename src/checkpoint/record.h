/* A checkpoint's record, trainer.json. docs/checkpoint-format.md specifies it. */
#pragma once

#include "base/text.h"
#include "formats/json.h"

#define RECORD_NAME "trainer.json"

enum {
    CHECKPOINT_FORMAT = 1,
    NUMERICS_VERSION = 1, /* raise it with any change to a rounding */
    DATA_VERSION = 2,     /* raise it when the same files can give other sequences */
};

/* Where a run stands. */
typedef struct {
    int64_t step;
    int64_t position;         /* sequences taken so far */
    int64_t skipped_in_a_row; /* updates */
} run_position;

/* With the tensors, this is all of a run's state. All zero is none. */
typedef struct {
    run_position progress;
    int64_t steps;   /* that the schedule spans */
    int64_t updates; /* the optimizer's count */
    int64_t numerics;
    json_object *settings; /* that decide the result */
    json_object *manifest; /* NULL for a state that is in no folder */
    int64_t data_version;
} checkpoint_record;

/* All but the manifest, in values of its own. */
json_object *record_to_json(const checkpoint_record *record);

/* These two fill a record that is to be freed, even after a failure. One that is missing or
 * malformed is MOIETY_DAMAGED, with no mend; one of a later format is bad input. */
moiety_status record_from_json(checkpoint_record *record, json_object *value, const char *place,
                               moiety_error *err);
moiety_status record_read(checkpoint_record *record, const char *folder, moiety_error *err);
void record_free(checkpoint_record *record);

#define FREEZE_KEY "model.freeze"

/* Adds the globs of the tensors that its run froze, and so has no moments for. */
moiety_status record_freeze(const checkpoint_record *record, text_list *globs, moiety_error *err);

/* The last step in writing a checkpoint: completes the manifest from the folder, and writes the
 * record with it. */
moiety_status record_write(const checkpoint_record *record, json_object *manifest,
                           const char *folder, moiety_error *err);
