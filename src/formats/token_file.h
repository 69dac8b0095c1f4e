/* Locating the ids in a file of token ids: .npy with or without a header, raw .bin, the shards of
 * llm.c and modded-nanogpt, and Megatron's .bin with its .idx. */
#pragma once

#include "base/range.h"
#include "formats/npy.h"

/* The types that the ids in a file without a header can have. A `raw_type` is an index into this
 * list. */
#define RAW_TYPES "none, uint8, uint16, uint32, uint64, int8, int16, int32, int64"
int raw_type_named(const char *name); /* Returns -1 for an unknown name. */

/* A zeroed struct is a closed file. */
typedef struct {
    integer_layout layout;
    bool is_raw;      /* No header states the type, so the user's was taken. */
    input_file index; /* Megatron's .idx, or a closed file */
    int64_t sequences, documents; /* the counts in the index */
} token_file;

/* Reads the header of `file`, or of its index, and no more. `raw_type_hint` tells the user how to
 * state the type. Close `t` even after a failure. */
moiety_status token_file_open(token_file *t, const input_file *file, int raw_type,
                              const char *raw_type_hint, moiety_error *err);
void token_file_close(token_file *t);

/* Receives the position of a document's first id in the file. */
typedef moiety_status document_visitor(void *user, int64_t position, moiety_error *err);

/* Visits the index's documents that start within `ids`, in ascending order and without the empty
 * ones. It needs constant memory, and reads only that part of the index. */
moiety_status token_file_documents(const token_file *t, range ids, document_visitor *visit,
                                   void *user, moiety_error *err);
