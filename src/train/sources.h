/* The training or the validation data of a run, as a list of sources. */
#pragma once

#include "data/file_list.h"
#include "data/order.h"
#include "records/encode_file.h"
#include "train/run.h"

/* The files that make up one source. Its strings are borrowed. */
typedef struct {
    const char *name;
    double weight;
    text_list paths;
    record_split split;
} source_files;

/* A zeroed struct has no source. Once filled it holds pointers to itself, so do not copy it. */
typedef struct {
    size_t count;
    const char **names; /* borrowed from the run */
    double *weights;
    corpus *corpora;
    sequence_order *orders;
    /* The order of all the data: a source's own, the mixture of the sources, or that of `joined`.
     * Its count is 0 for validation sources that are evaluated only apart. */
    sequence_order order;
    corpus joined; /* the validation sources as one stream, if they are given as plain paths */
} source_list;

/* Allocates `count` empty sources. Free the list even after a failure. */
moiety_status source_list_init(source_list *list, size_t count, moiety_error *err);
void source_list_free(source_list *list);

/* Returns the number of sources of a side, which is TRAIN_FILES or VALID_FILES. The training data
 * has several only if it has weights. */
size_t source_count(const moiety_run *run, int side);

source_files source_files_at(const moiety_run *run, const data_split *files, int side,
                             size_t index);

/* Returns "data.train" for TRAIN_FILES, and "data.valid" for VALID_FILES. */
const char *data_key(int side);
