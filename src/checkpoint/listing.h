/* Listing the tensors in safetensors files as they are stored, without reference to a model. */
#pragma once

#include "base/range.h"
#include "base/text.h"
#include "formats/safetensors.h"

bool has_tensor_files(const char *folder, const char *stem);

/* Finds `<stem>.safetensors` or, if that does not exist, its index. The key transformers_weights in
 * a model's config.json may name another file or index. */
moiety_status find_file_or_index(file_path *path, const char *folder, const char *stem,
                                 moiety_error *err);

/* Adds the path of that file to `files`, or the paths of the shards in that index. */
moiety_status list_tensor_files(text_list *files, const char *folder, const char *stem,
                                moiety_error *err);

typedef struct {
    stored_tensor stored;
    size_t file;
} listed_tensor;

/* The tensors of one or more files. A zeroed struct is an empty listing. */
typedef struct {
    text_list files;
    text_list strings;      /* owns the tensors' names and dtype names */
    listed_tensor *tensors; /* sorted by file and offset */
    int64_t count;
    json_object *index_of; /* maps a tensor's name to its index in `tensors` */
    input_file open;
    size_t files_read; /* the number of files whose headers have been read */
} listing;

/* Lists the tensor set `stem` in the folder `path` or, if `stem` is NULL, the single file `path`.
 * Free the listing even after a failure. */
moiety_status listing_open(listing *l, const char *path, const char *stem, moiety_error *err);

/* Lists a safetensors file that is in memory. The bytes must outlive the listing. */
moiety_status listing_from_memory(listing *l, const char *name, const void *bytes, size_t size,
                                  moiety_error *err);
void listing_free(listing *l);

/* Adds a copy of a tensor of one of `l->files`, and refuses a name that is listed already. Call
 * listing_sort after the last tensor. */
moiety_status listing_add(listing *l, const listed_tensor *added, moiety_error *err);
void listing_sort(listing *l);

/* Returns NULL if no tensor has that name. */
const listed_tensor *listing_find(const listing *l, const char *name);

int64_t listing_bytes(const listing *l);

/* Reads a range of a tensor's bytes. The range is relative to the tensor's start. */
moiety_status listing_read(listing *l, const listed_tensor *t, range bytes, void *to,
                           moiety_error *err);
