/* Reading a model's tensors from a folder of safetensors files, or from a copy, in bounded memory.
 */
#pragma once

#include "base/text.h"
#include "checkpoint/parts.h"
#include "formats/safetensors.h"
#include "model/param_names.h"

typedef struct {
    bool found;
    size_t file;
    dtype type;
    int64_t offset;
} tensor_source;

/* All zero is a closed one. */
typedef struct {
    const param_table *params;
    bool trainable_only; /* the files have nothing for the other tensors */
    text_list files;
    tensor_source *sources;       /* one for each entry */
    tensor_source duplicate_head; /* a head that a tied model's files carry as well */
    const flat_buffer *whole;     /* or, in place of all those, a store that has the whole model */
    uint64_t *sums;               /* one for each file, or NULL */
} tensor_reader;

/* Finds the catalog's tensors in a part's safetensors file, or in the shards that its index names.
 * A tensor that is missing, misshapen or left over is bad input. Close it even after a failure. */
moiety_status reader_open(tensor_reader *r, const char *folder, state_part part,
                          const param_table *c, moiety_error *err);
moiety_status reader_open_buffer(tensor_reader *r, const flat_buffer *whole, const param_table *c,
                                 moiety_error *err);
void reader_close(tensor_reader *r);

/* Returns the dtype in which the reader's source stores a tensor. */
dtype reader_stored_type(const tensor_reader *r, int64_t index);

/* Lets the frozen tensors of `params`, the reader's table, keep the dtypes that they are stored in.
 */
void reader_keep_stored_types(const tensor_reader *r, param_table *params);

/* Has reader_load add what it reads to the files' `sums`. If one rank takes the headers, then over
 * all ranks they come to the checksums of files that hold nothing but the model's tensors. */
moiety_status reader_start_sums(tensor_reader *r, bool headers, moiety_error *err);

/* Reads the shards that this rank owns, and nothing else. */
moiety_status reader_load(const tensor_reader *r, const flat_buffer *into, moiety_error *err);

/* A checksum of the values, as fp32, in part `index` of `parts` of every tensor. Those of all parts
 * add up to one number, however many there are, and however the values are stored and split. */
moiety_status reader_fingerprint(const tensor_reader *r, int index, int parts,
                                 uint64_t *fingerprint, moiety_error *err);

/* Reads elements of one entry of the catalog as floats, in any order. */
typedef struct {
    const tensor_reader *reader;
    input_file file;
    float *piece; /* what was read last */
} tensor_cursor;

enum { CURSOR_PIECE = 1 << 18 }; /* the most elements at a time */

/* Free it even after a failure. */
moiety_status cursor_init(tensor_cursor *c, const tensor_reader *r, moiety_error *err);
moiety_status cursor_read(tensor_cursor *c, int64_t index, range elements, moiety_error *err);
void cursor_free(tensor_cursor *c);

/* Refuses a spare head that differs from the embedding in that part of it. */
moiety_status cursor_check_head(tensor_cursor *c, range part, moiety_error *err);

/* Of the saved tensor that has an entry. A vector has one axis. */
shape saved_shape(const param_table *c, int64_t index);
