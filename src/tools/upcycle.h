/* Upcycling: turning a dense model into its MoE sibling, whose experts are all copies of its MLPs.
 * A token's gates add up to one, so the outputs are the dense model's whatever the routers choose.
 */
#pragma once

#include "base/progress.h"
#include "checkpoint/reader.h"
#include "checkpoint/writer.h"
#include "formats/json.h"
#include "formats/tokenizer.h"

/* Holds pointers to itself: do not copy it. All zero is none. */
typedef struct {
    param_table dense, moe;
    int64_t *entries; /* the first entry of `moe` in each saved tensor */
    tensor_reader reader;
    tensor_cursor cursor;
    tokenizer tokenizer; /* with these files, the new model gets the dense model's ids */
    json_object *config; /* of the new model */
    dtype type;
    uint64_t seed;
    progress_counter *progress;
} upcycling;

/* Checks that the folder's model can be upcycled, and makes `set` the new model's tensors. They
 * have the dtype `type` or, with DTYPE_OTHER, one that loses nothing. Free it even after a failure.
 */
moiety_status upcycling_open(upcycling *u, const char *folder, const moiety_conversion *how,
                             dtype type, progress_counter *progress, tensor_set *set,
                             moiety_error *err);
void upcycling_free(upcycling *u);
