/* Upcycling: a dense model as the Mixtral whose experts are all copies of its MLPs. A Mixtral's
 * gates add up to one, so its outputs are the dense model's whatever the routers choose. */
#pragma once

#include "base/progress.h"
#include "checkpoint/reader.h"
#include "checkpoint/writer.h"
#include "formats/json.h"
#include "formats/tokenizer.h"

/* Holds pointers to itself: do not copy it. All zero is none. */
typedef struct {
    param_table dense, routed;
    tensor_reader reader;
    tensor_cursor cursor;
    tokenizer tokenizer; /* its files give the Mixtral the dense model's ids */
    json_object *config; /* of the new model */
    dtype type;
    uint64_t seed;
    progress_counter *progress;
} upcycling;

/* Checks that the folder's model can be upcycled, and makes `set` the new model's tensors. They are
 * of `type` or, with DTYPE_OTHER, of one that loses nothing. Free it even after a failure. */
moiety_status upcycling_open(upcycling *u, const char *folder, const moiety_conversion *how,
                             dtype type, progress_counter *progress, tensor_set *set,
                             moiety_error *err);
void upcycling_free(upcycling *u);
