/* Upcycling: turning a dense model into the matching MoE family, with every expert a copy of the
 * dense MLP. A token's routing weights add up to one, so the outputs equal the dense model's for
 * any routing. */
#pragma once

#include "base/progress.h"
#include "checkpoint/reader.h"
#include "checkpoint/writer.h"
#include "formats/json.h"
#include "formats/tokenizer.h"

/* The state of an upcycling. It holds pointers to itself, so do not copy it. A zeroed struct is
 * safe to free. */
typedef struct {
    param_table dense, moe;
    int64_t *entries; /* the first entry of `moe` in each saved tensor */
    tensor_reader reader;
    tensor_cursor cursor;
    tokenizer tokenizer; /* the files that give the MoE model the dense model's token ids */
    json_object *config; /* the MoE model's config */
    dtype type;
    uint64_t seed;
    progress_counter *progress;
} upcycling;

/* Checks that the folder's model can be upcycled, and makes `set` the MoE model's tensors. They
 * have the dtype `type`. With DTYPE_OTHER they keep the dense model's dtype, or are fp32 if that is
 * mixed or fp64. Free `u` even after a failure. */
moiety_status upcycling_open(upcycling *u, const char *folder, const moiety_conversion *options,
                             dtype type, progress_counter *progress, tensor_set *set,
                             moiety_error *err);
void upcycling_free(upcycling *u);
