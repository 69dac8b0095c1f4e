/* A checkpoint: a Hugging Face folder, with the optimizer's moments and trainer.json beside it. */
#pragma once

#include "formats/json.h"
#include "formats/tokenizer.h"
#include "optim/optimizer.h"

enum {
    CHECKPOINT_FORMAT = 1,
    NUMERICS_VERSION = 1, /* raise it with any change to a rounding */
};

/* Where a run stands. With the tensors, this is all of its state. */
typedef struct {
    int64_t step;
    int64_t position;         /* sequences taken so far */
    int64_t skipped_in_a_row; /* updates */
} progress;

typedef struct {
    const optimizer *optimizer; /* and through it, the weights */
    const json_t *config;
    const json_t *generation; /* or NULL */
    const tokenizer *tokenizer;
    json_t *settings; /* that decide the result */
    progress progress;
} checkpoint_contents;

/* Collective: makes and fills a folder, and syncs all of it. Rank 0's status is the one that tells.
 */
moiety_status checkpoint_write(const char *folder, const checkpoint_contents *contents,
                               moiety_error *err);

/* What trainer.json says. */
typedef struct {
    json_t *all; /* release with json_decref */
    json_t *settings, *checksums;
    progress progress;
    int64_t updates, numerics;
} checkpoint_record;

moiety_status checkpoint_read_record(checkpoint_record *record, const char *folder,
                                     moiety_error *err);

/* Verifies this rank's part of the checksums, and loads its shards of the weights and the moments.
 */
moiety_status checkpoint_load(const char *folder, const checkpoint_record *record, optimizer *into,
                              moiety_error *err);
