/* Splitting sets of tensors into safetensors files, and making those files' headers and indexes. */
#pragma once

#include "base/range.h"
#include "checkpoint/file_checksum.h"
#include "formats/safetensors.h"
#include "model/param_names.h"

enum { WRITER_CHUNK = 2 << 20 }; /* the most bytes that a rank gathers at a time */

/* Tensors that are saved together, such as a model's weights or one moment of its optimizer. */
typedef struct tensor_set tensor_set;
struct tensor_set {
    const char *stem; /* the start of its files' names; it may include a subfolder */
    int64_t count;
    void *source;
    /* Returns the name, dtype and shape of a tensor. The returned name may point into `name`. */
    stored_tensor (*describe)(const tensor_set *set, int64_t index, tensor_name *name);
    /* Posts the messages that gather a range of a tensor's bytes into `to` on the rank `writer`,
     * and does not wait for them. The writer calls it, and so does every rank for which
     * `sent_bytes` overlaps the range. The range holds whole elements, and at most WRITER_CHUNK
     * bytes. It counts in the source's order: the writer transposes and interleaves. */
    moiety_status (*gather)(const tensor_set *set, int64_t index, range bytes, int writer, void *to,
                            moiety_error *err);
    /* Returns a range of a tensor's bytes that contains all those that this rank sends to `writer`,
     * which is another rank. A set that only a single process writes may leave it NULL. */
    range (*sent_bytes)(const tensor_set *set, int64_t index, int writer);
    /* The number of frozen weights. They come first, and share no file with the other tensors. */
    int64_t frozen_count;
    int64_t carried_count; /* The first of those are carried tensors, in files of their own too. */
};

/* Returns the elements that a range of a tensor's bytes holds. Those of DTYPE_OTHER are bytes. */
static inline range elements_in(range bytes, dtype type)
{
    const int64_t size = max_i64((int64_t)dtype_size(type), 1);
    return (range){bytes.begin / size, bytes.count / size};
}

static inline range bytes_of(range elements, dtype type)
{
    const int64_t size = (int64_t)dtype_size(type);
    return (range){elements.begin * size, elements.count * size};
}

typedef struct {
    const tensor_set *set;
    range tensors;
    int number, files_in_set; /* `number` starts at 1 */
    char name[128];           /* relative to the checkpoint's folder */
    bool is_linked;           /* hard-linked from the previous checkpoint, and so not written */
    file_checksum checksum;   /* valid once the file is written or linked */
} tensor_file;

static inline bool file_is_frozen(const tensor_file *f)
{
    return f->tensors.begin < f->set->frozen_count;
}

typedef struct {
    tensor_file *at; /* the files of one set are consecutive */
    int64_t count, capacity;
} tensor_file_list;

/* Adds a set's files: `<stem>.safetensors`, or numbered ones of at most `shard_bytes`. A larger
 * tensor has a file to itself. The split depends only on the tensors' names and sizes. Free
 * `files->at`. */
moiety_status tensor_files_add(tensor_file_list *files, const tensor_set *set, int64_t shard_bytes,
                               moiety_error *err);

/* Returns an upper bound on the file's size. */
int64_t tensor_file_max_bytes(const tensor_file *f);

/* Encodes the file's header, which is everything before the tensors' bytes. Free `*bytes`. */
moiety_status tensor_file_header(const tensor_file *f, char **bytes, size_t *size,
                                 moiety_error *err);

/* Returns the content of `<stem>.safetensors.index.json`, given the first of a set's files. */
json_object *tensor_files_index(const tensor_file *first);
