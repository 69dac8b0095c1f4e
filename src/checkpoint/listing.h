/* The tensors of some safetensors files as they are stored, whatever model they are of. */
#pragma once

#include "base/range.h"
#include "base/text.h"
#include "formats/safetensors.h"

bool has_tensor_files(const char *folder, const char *stem);

/* Adds the path of `<stem>.safetensors`, or else those of the shards that its index names. A
 * model's config.json may name another file or index, in transformers_weights. */
moiety_status list_tensor_files(text_list *files, const char *folder, const char *stem,
                                moiety_error *err);

typedef struct {
    stored_tensor stored;
    size_t file;
} listed_tensor;

/* All zero is an empty one. Free it even after a failure. */
typedef struct {
    text_list files, words; /* the second has the tensors' names and types */
    listed_tensor *tensors; /* in the order in which they lie */
    int64_t count;
    json_object *index_of; /* by name */
    input_file open;
    size_t files_read; /* for their headers */
} listing;

/* With no stem, `path` is a single file. */
moiety_status listing_open(listing *l, const char *path, const char *stem, moiety_error *err);

/* For a file in memory, which it borrows. */
moiety_status listing_from_memory(listing *l, const char *name, const void *bytes, size_t size,
                                  moiety_error *err);
void listing_free(listing *l);

/* NULL if there is none. */
const listed_tensor *listing_find(const listing *l, const char *name);

int64_t listing_bytes(const listing *l);

/* Reads some of a tensor's bytes. */
moiety_status listing_read(listing *l, const listed_tensor *t, range bytes, void *to,
                           moiety_error *err);
