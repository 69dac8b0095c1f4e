/* Splitting sets of tensors into safetensors files, and making those files' headers and indexes. */
#pragma once

#include "base/range.h"
#include "checkpoint/file_sum.h"
#include "formats/safetensors.h"
#include "model/param_names.h"

/* Tensors that are saved together, such as a model's weights or one moment of its optimizer. */
typedef struct tensor_set tensor_set;
struct tensor_set {
    const char *stem; /* of its files' names; it may start with a subfolder */
    int64_t count;
    void *source;
    /* The result's name may point into `name`. */
    stored_tensor (*describe)(const tensor_set *set, int64_t index, tensor_name *name);
    /* Called on every rank, in the same order. After the next comm_complete, these bytes of the
     * tensor must be at `to` on the rank `writer`. They are whole elements, and at most
     * WRITER_PIECE bytes. */
    moiety_status (*gather)(const tensor_set *set, int64_t index, range bytes, int writer, void *to,
                            moiety_error *err);
    /* The first this many tensors are frozen weights. They share no file with the others. */
    int64_t frozen_count;
};

typedef struct {
    const tensor_set *set;
    range tensors;
    int number, files_in_set; /* the number counts from 1 */
    char name[128];           /* its path from the checkpoint's folder */
    bool is_linked;           /* to an earlier checkpoint's file, and so is not written */
    file_facts facts;         /* once it is written or linked */
} tensor_file;

typedef struct {
    tensor_file *at; /* set after set */
    int64_t count;
} tensor_file_list;

/* Adds a set's files: `<stem>.safetensors`, or numbered ones of at most `file_bytes`. A larger
 * tensor has a file to itself. The split depends only on the tensors' names and sizes. Free
 * `files->at`. */
moiety_status tensor_files_add(tensor_file_list *files, const tensor_set *set, int64_t file_bytes,
                               moiety_error *err);

/* Returns an upper bound on the file's size. */
int64_t tensor_file_max_bytes(const tensor_file *f);

/* Makes all that comes before the tensors' bytes in the file. Free `*bytes`. */
moiety_status tensor_file_header(const tensor_file *f, char **bytes, size_t *size,
                                 moiety_error *err);

/* Returns the content of `<stem>.safetensors.index.json`, given the first of a set's files. */
json_object *tensor_files_index(const tensor_file *first);
