/* Writing and loading a checkpoint: a Hugging Face or PEFT folder that also holds the rest of the
 * training state. */
#pragma once

#include "checkpoint/adapter_folder.h"
#include "checkpoint/carried.h"
#include "checkpoint/manifest.h"
#include "checkpoint/parts.h"
#include "checkpoint/record.h"
#include "checkpoint/writer.h"
#include "config/config.h"
#include "formats/tokenizer.h"

/* Borrowed pointers to everything that a checkpoint holds. */
typedef struct {
    const model_config *config;
    const tokenizer *tokenizer;
    const flat_buffer *parts[PART_COUNT]; /* NULL for a part that the state does not have */
    checkpoint_record record;             /* zeroed if there are only weights */
    const base_identity *base;            /* of the model's adapters, if it has or gets any */
    carried_tensors *carried;             /* or NULL, as it is with adapters: their base has them */
} run_state;

/* Returns the content of the state's config.json. Release it with json_object_put. */
json_object *state_config(const run_state *state);

/* Adds copies of the state's config and generation config to `to`. */
moiety_status state_copy_config(model_config *to, const run_state *state, const char *source,
                                moiety_error *err);

/* Writes the state's tensor files with write_tensors. Collective, with the same status on all
 * ranks. */
moiety_status checkpoint_write_tensors(const char *folder, const run_state *state,
                                       const write_options *options, json_object *manifest,
                                       moiety_error *err);

/* Writes the configs, the tokenizer and trainer.json, and syncs the folders. It reads no tensor.
 * Call it on rank 0, after all ranks have synced their tensor files. */
moiety_status checkpoint_write_metadata(const char *folder, const run_state *state,
                                        json_object *manifest, moiety_error *err);

static inline const char *checkpoint_stem(const checkpoint_record *record, state_part part)
{
    return part_stem(part, record_has_lora(record));
}

static inline bool checkpoint_has(const checkpoint_record *record, state_part part)
{
    return manifest_bytes(record->manifest, checkpoint_stem(record, part)) > 0;
}

/* Loads this rank's shards of one part of the state, and verifies the files' checksums while it
 * reads them. With LoRA, it loads only the adapter. `of_weights` are the headers of the weights'
 * files, if the ranks have shared them. Collective, with the same status on all ranks. */
moiety_status checkpoint_load(const char *folder, const checkpoint_record *record,
                              const shared_headers *of_weights, state_part part,
                              const flat_buffer *into, moiety_error *err);
