/* A folder that is read as a model, and the checkpoint that it belongs to, if any. */
#pragma once

#include "checkpoint/checkpoint.h"

/* The folder that is `named`, by its path or as a model in the hub's cache, or the newest
 * checkpoint if it is a run's output folder. A `latest` in it is followed once and for all, since a
 * running job moves that link. */
moiety_status find_folder(file_path *folder, const char *named, moiety_error *err);

/* Likewise, and refuses one without a config.json. */
moiety_status find_model_folder(file_path *folder, const char *path, moiety_error *err);

/* All zero is none. */
typedef struct {
    file_path folder; /* of the checkpoint */
    state_part part;  /* that the model's weights are there: its weights, or their average */
    checkpoint_record record;
} model_origin;

/* The record stays all zero unless the folder is a checkpoint or the average in one, and
 * trainer.json can be read. Free it with record_free. */
moiety_status origin_find(model_origin *o, const char *folder, moiety_error *err);

/* Holds the model's weights to their checksums, if it has any. `how.stem` is ignored. */
moiety_status origin_verify(const model_origin *o, verification how, moiety_error *err);
