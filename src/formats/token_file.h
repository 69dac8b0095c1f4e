/* Locating the ids in a file of token ids: .npy with or without a header, raw .bin, the shards of
 * llm.c and modded-nanogpt, and Megatron's .bin with its .idx. */
#pragma once

#include "base/range.h"
#include "formats/npy.h"

/* The types that the ids in a file without a header can have. A `raw_type` is an index into this
 * list. */
#define RAW_TYPES "none, uint8, uint16, uint32, uint64, int8, int16, int32, int64"
int raw_type_named(const char *name); /* Returns -1 for an unknown name. */

#define MEGATRON_INDEX_MAGIC "MMIDIDX\0\0"

/* Returns whether `path` ends in .idx and has a .bin of the same name beside it. */
bool is_megatron_index_path(const char *path);

/* A zeroed struct is a closed file. */
typedef struct {
    integer_layout layout;
    bool is_raw; /* No header states the type, so the user's was taken. */
    /* The file's .npy header states another type than the user's. The header's type is taken. */
    bool contradicts_type;
    input_file index;             /* Megatron's .idx, or a closed file */
    int64_t sequences, documents; /* the counts in the index, with the empty ones */
    /* The length of the index's array of document bounds. If it is below 2, each sequence is a
     * document. */
    int64_t bounds;
} token_file;

/* Reads the header of `file`, or of its index, and no more. `raw_type_hint` tells the user how to
 * state the type. A type that contradicts a header is refused, except that for a .npy header
 * `contradicts_type` is set. Close `t` even after a failure. */
moiety_status token_file_open(token_file *t, const input_file *file, int raw_type,
                              const char *raw_type_hint, moiety_error *err);
void token_file_close(token_file *t);

/* Refuses the file at `path`, for which `contradicts_type` is set. */
moiety_status token_file_refuse_type(const token_file *t, const char *path, int raw_type,
                                     moiety_error *err);

/* Receives the position of a document's first id in the file. */
typedef moiety_status document_visitor(void *user, int64_t position, moiety_error *err);

/* Visits the index's documents that start within `ids`, in ascending order and without the empty
 * ones. It needs constant memory, and reads only that part of the index. A file without an index
 * has no documents. */
moiety_status token_file_documents(const token_file *t, range ids, document_visitor *visit,
                                   void *user, moiety_error *err);
