/* Resolving a model's name to a folder, and finding the checkpoint that the folder belongs to. */
#pragma once

#include "checkpoint/checkpoint.h"

/* Resolves a path, or the name of a model in the Hugging Face cache, to a folder. A run's output
 * folder resolves to its newest checkpoint. The result never goes through the `latest` symlink,
 * because a running job moves it. */
moiety_status find_folder(file_path *folder, const char *named, moiety_error *err);

/* Returns whether a folder holds a PEFT adapter, and no whole model. */
bool is_adapter_folder(const char *folder);

/* Refuses a folder that holds both. transformers would apply the adapter, maybe a second time. */
moiety_status refuse_model_with_adapter(const char *folder, moiety_error *err);

/* Resolves a name like find_folder, and rejects a folder that has no config.json and no adapter. */
moiety_status find_model_folder(file_path *folder, const char *path, moiety_error *err);

/* The checkpoint that a model's weights belong to. */
typedef struct {
    file_path folder; /* the checkpoint's folder */
    state_part part;  /* PART_WEIGHTS or PART_EMA */
    checkpoint_record record;
} model_origin;

/* Finds the checkpoint that a model folder belongs to. `o->record` stays zeroed unless the folder
 * is a checkpoint or its EMA folder, and trainer.json can be read. Free `o->record` with
 * record_free. */
moiety_status model_origin_find(model_origin *o, const char *folder, moiety_error *err);

/* Verifies the checksums of the model's weights, if they belong to a checkpoint. `options.stem` is
 * ignored. */
moiety_status model_origin_verify(const model_origin *o, verification options, moiety_error *err);

/* Calls model_origin_find and model_origin_verify. */
moiety_status model_folder_verify(const char *folder, verification options, moiety_error *err);
