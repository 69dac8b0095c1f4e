/* A checkpoint: a Hugging Face folder, with the rest of a run's state beside the weights. */
#pragma once

#include "checkpoint/manifest.h"
#include "checkpoint/parts.h"
#include "checkpoint/record.h"
#include "checkpoint/writer.h"
#include "config/config.h"
#include "formats/tokenizer.h"

/* A view of all that a checkpoint holds. */
typedef struct {
    const model_config *config;
    const tokenizer *tokenizer;
    const flat_buffer *parts[PART_COUNT]; /* NULL for those that it lacks */
    checkpoint_record record;             /* all zero for weights alone */
} run_state;

/* The config as it is saved, for json_object_put. */
json_object *state_config(const run_state *state);

/* Adds that, and the generation config, to `to`. */
moiety_status state_copy_config(model_config *to, const run_state *state, const char *source,
                                moiety_error *err);

/* Collective, with the same status on all ranks: the tensor files, as by write_tensors. */
moiety_status checkpoint_write_tensors(const char *folder, const run_state *state,
                                       const write_options *options, json_object *manifest,
                                       moiety_error *err);

/* For rank 0, once those are synced: adds the rest and syncs the folders. It reads no tensor. */
moiety_status checkpoint_complete(const char *folder, const run_state *state, json_object *manifest,
                                  moiety_error *err);

static inline bool checkpoint_has(const checkpoint_record *record, state_part part)
{
    return manifest_bytes(record->manifest, names_of(part).stem) > 0;
}

/* Collective, with the same status on all ranks: fills the owned shards, and verifies the files'
 * checksums on the way. */
moiety_status checkpoint_load(const char *folder, const checkpoint_record *record, state_part part,
                              const flat_buffer *into, moiety_error *err);
