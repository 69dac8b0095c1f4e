/* Reading a model's tensors in bounded memory, from safetensors files or from a flat buffer. */
#pragma once

#include "base/text.h"
#include "checkpoint/parts.h"
#include "checkpoint/quantized_tensor.h"
#include "checkpoint/shared_headers.h"
#include "model/param_names.h"

/* Where one entry of the parameter table is stored. */
typedef struct {
    bool found;
    size_t file;
    dtype type;
    int64_t offset;
    /* If `step` is above 1, the entry has every step-th element of the file's bytes `interleaved`.
     */
    int64_t step;
    range interleaved;
    /* If set, `interleaved` is instead the transposed matrix that has all parts of its expert. */
    bool transposed;
    /* If `type` is MXFP4 or FP8, the entry is the elements of this tensor from `offset` on. */
    quantized_tensor quantized;
} tensor_source;

/* Which entries of a table with adapters a reader has. */
typedef enum { CONTENTS_BASE, CONTENTS_ADAPTER, CONTENTS_ALL } reader_contents;

/* A source of a model's tensors. A zeroed struct is a closed reader. */
typedef struct {
    const param_table *params;
    reader_contents contents;
    bool trainable_only;    /* the files hold only the trainable tensors */
    bool prequantized_only; /* reader_load skips what `params` does not hold in MXFP4 or FP8 */
    text_list files;
    tensor_source *sources;       /* one for each entry of `params` */
    tensor_source duplicate_head; /* the LM head, if a tied model's files store it too */
    /* If set, the reader reads this unsharded buffer instead of files. */
    const flat_buffer *buffer;
    /* How many tokens the model has beyond the source's. reader_load gives them the mean of the
     * source's rows, and reader_fingerprint leaves them out. */
    int64_t new_tokens;
    uint64_t *checksums; /* each file's checksum so far, or NULL */
    /* If set, reader_load adds the fingerprint of the shards that it loads. */
    uint64_t *fingerprint;
} tensor_reader;

static inline bool reader_has(const tensor_reader *r, int64_t index)
{
    const param_info *p = &r->params->entries[index];
    if (r->trainable_only && !param_is_trainable(p)) return false;
    if (r->contents == CONTENTS_ADAPTER) return p->in_adapter;
    return r->contents == CONTENTS_ALL || index < r->params->base_count;
}

/* Finds the tensors of `params` in a part's safetensors file, or in the shards that its index
 * names. If `params` has adapters, the folder is a PEFT folder, and has only the adapter. A missing
 * or unexpected tensor, or a wrong shape, gives MOIETY_BAD_INPUT. Close the reader even after a
 * failure. */
moiety_status reader_open(tensor_reader *r, const char *folder, state_part part,
                          const param_table *params, moiety_error *err);
/* Like reader_open, but takes the files' headers from `headers` if that covers them. */
moiety_status reader_open_shared(tensor_reader *r, const shared_headers *headers,
                                 const char *folder, state_part part, const param_table *params,
                                 moiety_error *err);
/* Opens a reader on a flat buffer that holds the unsharded model. */
moiety_status reader_open_buffer(tensor_reader *r, const flat_buffer *buffer,
                                 const param_table *params, moiety_error *err);

/* Like the functions above, for the weights that a run starts from, whose vocabulary may be
 * smaller than that of `params`. `base_vocab` is the vocab_size in the folder's own config, or 0 if
 * it must be equal. The folder holds the base of any adapters. `headers` may be NULL. */
moiety_status reader_open_initial(tensor_reader *r, const shared_headers *headers,
                                  const char *folder, int64_t base_vocab, const param_table *params,
                                  moiety_error *err);
moiety_status reader_open_initial_buffer(tensor_reader *r, const flat_buffer *buffer,
                                         const param_table *params, moiety_error *err);
void reader_close(tensor_reader *r);

/* Returns the dtype in which the reader's source stores a tensor. It is fp32 for an FP8 tensor that
 * does not fit the blocks of DTYPE_FP8. */
dtype reader_stored_type(const tensor_reader *r, int64_t index);

/* Sets the frozen tensors of `params`, which must be the reader's table, to the dtypes in which
 * they are stored. */
void reader_keep_stored_types(const tensor_reader *r, param_table *params);

/* A checkpoint has its frozen MXFP4 and FP8 tensors widened. Gives those of `params` their dtype
 * again if `initial` seems to have the same values. They must then be loaded from `initial` before
 * the checkpoint is loaded, which verifies them.
 *
 * Each rank of `world`, which may be NULL, compares only a part of the entries. So a tensor may
 * keep its dtype only if it does on all ranks. */
moiety_status reader_keep_prequantized_types(const tensor_reader *initial,
                                             const tensor_reader *checkpoint, param_table *params,
                                             const moiety_comm *world, moiety_error *err);

/* Makes reader_load add the checksums of the bytes that it reads to `r->checksums`, which start as
 * those of this rank's part of the headers. The sums over all ranks are then the files' checksums,
 * provided that the files hold only the model's tensors. */
moiety_status reader_start_checksums(tensor_reader *r, const moiety_comm *world, moiety_error *err);

/* Loads the shards that this rank owns, and reads no others. */
moiety_status reader_load(const tensor_reader *r, const flat_buffer *into, moiety_error *err);

/* Splits the concatenated tensors into `parts` ranges, and hashes the fp32 values of range `index`.
 * The results for all indices add up to the model's fingerprint, which does not depend on `parts`,
 * the dtypes or the split into files. */
moiety_status reader_fingerprint(const tensor_reader *r, int index, int parts,
                                 uint64_t *fingerprint, moiety_error *err);

/* Reads ranges of the parameter table's entries as floats, in any order. */
typedef struct {
    const tensor_reader *reader;
    input_file file;
    quantized_reader quantized;
    float *chunk; /* the elements that the last cursor_read returned */
    /* The stored tensor that holds the interleaved or transposed entry that was read last, and that
     * entry's source. */
    char *interleaved;
    const tensor_source *interleaved_source;
} tensor_cursor;

enum { CURSOR_CHUNK = 1 << 18 }; /* the most elements that one cursor_read can return */

/* Free the cursor even after a failure. */
moiety_status cursor_init(tensor_cursor *c, const tensor_reader *r, moiety_error *err);
moiety_status cursor_read(tensor_cursor *c, int64_t index, range elements, moiety_error *err);
void cursor_free(tensor_cursor *c);

/* Fails if the files of a tied model store an LM head that differs from the embedding in the given
 * elements. */
moiety_status cursor_check_head(tensor_cursor *c, range elements, moiety_error *err);

/* Returns the shape of the saved tensor that contains the entry `index`. A vector has one axis. */
shape saved_shape(const param_table *params, int64_t index);

/* Describes that tensor for a writer whose source supplies the entries as they are in memory. */
stored_tensor saved_tensor(const param_table *params, int64_t index, const char *name, dtype type);

/* Returns where an entry lies, given the start of the stored tensor that stacks it. */
tensor_source source_in_stack(const param_table *params, int64_t index, tensor_source stack);

/* Returns the shape of saved_shape in a loaded model of transformers 5, which stacks the experts.
 */
shape stacked_shape(const param_table *params, int64_t index);
