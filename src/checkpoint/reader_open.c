/* Opening a tensor_reader: finding the file and offset of each parameter, and rejecting files that
 * do not match the model. */
#include "checkpoint/reader.h"

#include "checkpoint/adapter_reader.h"
#include "checkpoint/listing.h"
#include "checkpoint/new_tokens.h"

#include <stdlib.h>
#include <string.h>

static shape stored_shape(const param_table *params, int64_t index, bool stacked)
{
    const param_info *p = &params->entries[index];
    const param_decl *decl = p->decl;
    const int64_t kernel = decl->conv_kernel;
    if (decl->is_depthwise) return (shape){3, {p->rows, 1, p->cols}};
    if (kernel) return (shape){4, {p->rows, p->cols / (kernel * kernel), kernel, kernel}};
    if (!stacked || !decl->experts)
        return decl->inputs ? (shape){2, {p->rows, p->cols}} : (shape){1, {p->cols}};
    if (!decl->inputs) return (shape){2, {decl->experts, decl->parts * p->cols}};
    if (param_is_stacked_transposed(params, index))
        return (shape){3, {decl->experts, p->cols, decl->parts * p->rows}};
    return (shape){3, {decl->experts, decl->parts * p->rows, p->cols}};
}

shape saved_shape(const param_table *params, int64_t index)
{
    return stored_shape(params, index,
                        params->spec.family->moe.saves_stacked && index < params->base_count);
}

shape stacked_shape(const param_table *params, int64_t index)
{
    return stored_shape(params, index, true);
}

stored_tensor saved_tensor(const param_table *params, int64_t index, const char *name, dtype type)
{
    stored_tensor t = stored_tensor_make(name, type, saved_shape(params, index));
    t.transposed = param_is_stacked_transposed(params, index);
    return t;
}

tensor_source source_in_stack(const param_table *params, int64_t index, tensor_source stack)
{
    const param_info *p = &params->entries[index];
    const int64_t before = index - params_stacked_with(params, index).begin;
    if (dtype_is_prequantized(stack.type)) {
        stack.offset = before * param_size(p);
        return stack;
    }
    const int64_t bytes = (int64_t)dtype_bytes(stack.type, param_size(p));
    stack.offset += before * bytes;
    stack.transposed = param_is_stacked_transposed(params, index);
    if (stack.transposed)
        stack.interleaved = (range){stack.offset - p->part * bytes, p->decl->parts * bytes};
    return stack;
}

typedef struct {
    tensor_reader *reader;
    const shared_headers *headers;
    /* maps a name to its entry; a stacked tensor's name maps to its first entry */
    json_object *entry_of;
    const text_list *files;
    size_t file;
    quantized_tensor quantized; /* of the tensor that is being visited; otherwise zeroed */
    /* The vocab_size in the folder's own config. It is 0 if the model's must match the files, and
     * once the first tensor has shown which of the two the files have. */
    int64_t base_vocab;
    /* A layer after the last is skipped if it is a multi-token prediction (MTP) layer. */
    tensor_name mtp_prefix, mtp_marker;
    bool has_mtp_marker;
    /* The error for a tensor in that layer. It is reported unless the marker is found. */
    moiety_error mtp_error;
} tensor_search;

static moiety_status index_names(tensor_search *s, const char *folder, moiety_error *err)
{
    const param_table *params = s->reader->params;
    const family *f = params->spec.family;
    enum { BYTES_EACH = 200 };
    moiety_status status =
        require_room(folder, (double)params->count * BYTES_EACH,
                     "use the config that belongs to these weights, or more memory", err);
    for (int64_t i = params->count - 1; !status && i >= 0; i--) {
        if (!reader_has(s->reader, i)) continue;
        for (name_form form = NAME_SAVED; form <= NAME_UNSTACKED; form++) {
            const tensor_name name = param_name(params, i, form);
            json_object_object_add(s->entry_of,
                                   with_saved_prefix(params, name.text, &(tensor_name){0}),
                                   json_object_new_int64(i));
        }
    }
    const int32_t after_last = (int32_t)params->spec.layers;
    s->mtp_prefix = fill_name_pattern(block_name_pattern(f, "", NAME_SAVED).text, after_last, -1);
    if (f->mtp_marker)
        s->mtp_marker = fill_name_pattern(block_name_pattern(f, f->mtp_marker, NAME_SAVED).text,
                                          after_last, -1);
    return status;
}

static moiety_status visit_unknown_tensor(tensor_search *s, const char *name, moiety_error *err)
{
    const bool may_be_mtp =
        *s->mtp_marker.text && strncmp(name, s->mtp_prefix.text, strlen(s->mtp_prefix.text)) == 0;
    s->has_mtp_marker |= strcmp(name, s->mtp_marker.text) == 0;
    error_set(may_be_mtp ? &s->mtp_error : err,
              "%s holds %s, for which the model has no place; use the config that belongs "
              "to these weights",
              s->files->items[s->file], name);
    return may_be_mtp ? MOIETY_OK : MOIETY_BAD_INPUT;
}

static moiety_status check_tensor(const char *path, const stored_tensor *found, shape expected,
                                  moiety_error *err)
{
    if (found->type == DTYPE_OTHER)
        return REFUSE(err, "%s: %s has the dtype %s; use weights in F32, BF16 or F16", path,
                      found->name, found->type_name);
    if (!shape_equal(found->shape, expected))
        return REFUSE(err,
                      "%s: %s has shape %s, but the config gives it %s; use the config that "
                      "belongs to these weights",
                      path, found->name, shape_text(found->shape).text, shape_text(expected).text);
    return MOIETY_OK;
}

static moiety_status refuse_smaller_vocab(int64_t vocab, int64_t stored, const char *source,
                                          moiety_error *err)
{
    return REFUSE(err,
                  "model.config.vocab_size is %lld, but %s has %lld tokens; a vocabulary can grow "
                  "but not shrink, so raise vocab_size or leave it out",
                  (long long)vocab, source, (long long)stored);
}

/* Checks the embedding or the LM head, which may lack the rows of new tokens. */
static moiety_status check_token_rows(tensor_search *s, const stored_tensor *found, int64_t index,
                                      moiety_error *err)
{
    tensor_reader *r = s->reader;
    const char *path = s->files->items[s->file];
    const param_info *p = &r->params->entries[index];
    if (s->base_vocab && shape_equal(found->shape, (shape){2, {s->base_vocab, p->cols}})) {
        if (p->rows < s->base_vocab) return refuse_smaller_vocab(p->rows, s->base_vocab, path, err);
        r->new_tokens = p->rows - s->base_vocab;
    }
    /* A tensor that matches neither config is reported against the folder's own. */
    const bool is_whole = shape_equal(found->shape, saved_shape(r->params, index));
    const int64_t rows = s->base_vocab && !is_whole ? s->base_vocab : p->rows - r->new_tokens;
    s->base_vocab = 0;
    return check_tensor(path, found, (shape){2, {rows, p->cols}}, err);
}

static moiety_status visit_tensor(tensor_search *s, const stored_tensor *found, moiety_error *err)
{
    tensor_reader *r = s->reader;
    const param_table *params = r->params;
    const char *path = s->files->items[s->file];
    const bool is_quantized = dtype_is_prequantized(s->quantized.type);
    const tensor_source source = {true, s->file, is_quantized ? s->quantized.type : found->type,
                                  found->offset, .quantized = s->quantized};
    if (text_ends_with(found->name, "rotary_emb.inv_freq"))
        return MOIETY_OK; /* a precomputed table, not a weight */
    if (params->spec.tied && strcmp(found->name, task_of(&params->spec)->tied_head_name) == 0) {
        r->duplicate_head = source;
        return check_token_rows(s, found, params->tied_embedding, err);
    }
    const json_object *known = json_object_object_get(s->entry_of, found->name);
    if (!known) return visit_unknown_tensor(s, found->name, err);

    /* A stacked tensor is the concatenation of all entries of one declaration. */
    const int64_t first = json_as_int(known);
    const tensor_name own_name = param_name(params, first, NAME_UNSTACKED);
    const bool stacked =
        strcmp(found->name, with_saved_prefix(params, own_name.text, &(tensor_name){0})) != 0;
    if (is_quantized &&
        found->transposed != (stacked && param_is_stacked_transposed(params, first)))
        return REFUSE(
            err,
            "%s: %s is %s, which a %s model cannot have there; use the model's unquantized weights",
            path, found->name, found->type_name, params->spec.family->model_type);
    const moiety_status status =
        has_token_rows(params, first)
            ? check_token_rows(s, found, first, err)
            : check_tensor(path, found, stored_shape(params, first, stacked), err);
    for (int64_t i = 0; !status && i < (stacked ? params_stacked_with(params, first).count : 1);
         i++) {
        if (r->sources[first + i].found)
            return REFUSE(err, "%s contains %s, which is also in %s; remove one of the two", path,
                          param_saved_name(params, first + i).text,
                          s->files->items[r->sources[first + i].file]);
        r->sources[first + i] = stacked ? source_in_stack(params, first + i, source) : source;
    }
    return status;
}

/* Codes and their scales are visited as the one tensor that they stand for. */
static moiety_status visit_listed(tensor_search *s, const listing *l, const listed_tensor *t,
                                  const quantization_config *config, moiety_error *err)
{
    const param_table *params = s->reader->params;
    if (holds_scales(l, &t->stored) ||
        name_has_prefix(t->stored.name, carried_prefixes(&params->spec)))
        return MOIETY_OK;
    stored_tensor found = t->stored;
    stored_name name;
    s->file = t->file;
    s->quantized = (quantized_tensor){0};
    const moiety_status status =
        holds_codes(&t->stored)
            ? quantized_tensor_open(&s->quantized, &found, &name, l, t, config, err)
            : MOIETY_OK;
    if (status) return status;
    tensor_name renamed;
    found.name = with_saved_prefix(params, found.name, &renamed);
    return visit_tensor(s, &found, err);
}

static moiety_status visit_files(tensor_search *s, const char *folder, state_part part,
                                 moiety_error *err)
{
    listing l;
    quantization_config config;
    moiety_status status =
        listing_open_shared(&l, s->headers, folder, state_part_names(part).stem, err);
    if (!status) status = quantization_config_read(&config, folder, err);
    if (!status) status = refuse_other_quantization(&config, &l, err);
    s->files = &l.files;
    for (int64_t i = 0; !status && i < l.count; i++)
        status = visit_listed(s, &l, &l.tensors[i], &config, err);
    s->files = NULL;
    s->reader->files = l.files;
    l.files = (text_list){0};
    listing_free(&l);
    return status;
}

static moiety_status check_complete(tensor_reader *r, const char *folder, moiety_error *err)
{
    /* When safetensors saves tied tensors, it may keep either of the two names. */
    const int64_t tied = r->params->tied_embedding;
    if (tied >= 0 && !r->sources[tied].found) {
        r->sources[tied] = r->duplicate_head;
        r->duplicate_head.found = false;
    }
    if (r->params->unties_head) {
        tensor_source *embedding = r->sources, *head = &r->sources[untied_head(r->params)];
        *(head->found ? embedding : head) = *(embedding->found ? embedding : head);
    }
    int64_t first = -1, missing = 0;
    for (int64_t i = 0; i < r->params->count; i++) {
        if (params_saved_with(r->params, i).begin != i) continue;
        if (!r->sources[i].found && reader_has(r, i) && missing++ == 0) first = i;
    }
    if (!missing) return MOIETY_OK;
    error_set(err, "%s lacks the tensor %s", r->files.count == 1 ? r->files.items[0] : folder,
              param_saved_name(r->params, first).text);
    if (missing > 1) error_append(err, " and %lld more", (long long)missing - 1);
    const char *head_name = task_of(&r->params->spec)->tied_head_name;
    if (missing == 1 && head_name &&
        strcmp(param_saved_name(r->params, first).text, head_name) == 0)
        error_append(
            err, "; if the head is the embedding, set tie_word_embeddings to true in the config");
    else
        error_append(err,
                     "; download the model again, or use the config that belongs to these weights");
    return MOIETY_BAD_INPUT;
}

static moiety_status open_files(tensor_reader *r, const shared_headers *headers, const char *folder,
                                state_part part, int64_t base_vocab, const param_table *params,
                                moiety_error *err)
{
    *r = (tensor_reader){.params = params,
                         .trainable_only = !part_is_model(part),
                         .sources = calloc((size_t)params->count, sizeof *r->sources)};
    tensor_search s = {.reader = r,
                       .headers = headers,
                       .entry_of = json_object_new_object(),
                       .base_vocab = base_vocab};
    moiety_status status = r->sources ? index_names(&s, folder, err) : FAIL_MEMORY(err);
    if (!status) status = visit_files(&s, folder, part, err);
    json_object_put(s.entry_of);
    if (!status && *s.mtp_error.message && !s.has_mtp_marker)
        status = REFUSE(err, "%s", s.mtp_error.message);
    return status ? status : check_complete(r, folder, err);
}

moiety_status reader_open_shared(tensor_reader *r, const shared_headers *headers,
                                 const char *folder, state_part part, const param_table *params,
                                 moiety_error *err)
{
    return has_adapters(params) ? reader_open_adapter(r, headers, folder, part, params, err)
                                : open_files(r, headers, folder, part, 0, params, err);
}

moiety_status reader_open(tensor_reader *r, const char *folder, state_part part,
                          const param_table *params, moiety_error *err)
{
    return reader_open_shared(r, NULL, folder, part, params, err);
}

moiety_status reader_open_initial(tensor_reader *r, const shared_headers *headers,
                                  const char *folder, int64_t base_vocab, const param_table *params,
                                  moiety_error *err)
{
    return open_files(r, headers, folder, PART_WEIGHTS, base_vocab, params, err);
}

static moiety_status check_buffer(const tensor_reader *r, moiety_error *err)
{
    const param_table *params = r->params, *buffer_params = r->buffer->plan->params;
    const int64_t count = r->contents == CONTENTS_ALL ? params->count : params->base_count;
    for (int64_t i = 0; i < count; i++) {
        const param_info *p = &params->entries[i];
        const shape expected = has_token_rows(params, i)
                                   ? (shape){2, {p->rows - r->new_tokens, p->cols}}
                                   : saved_shape(params, i);
        if (buffer_params->count != count ||
            strcmp(param_saved_name(params, i).text, param_saved_name(buffer_params, i).text) !=
                0 ||
            !shape_equal(expected, saved_shape(buffer_params, i)))
            return REFUSE(err, "the config describes different tensors than the model has; do not "
                               "change the model's dimensions");
    }
    return MOIETY_OK;
}

moiety_status reader_open_buffer(tensor_reader *r, const flat_buffer *buffer,
                                 const param_table *params, moiety_error *err)
{
    *r = (tensor_reader){.params = params, .contents = CONTENTS_ALL, .buffer = buffer};
    return check_buffer(r, err);
}

moiety_status reader_open_initial_buffer(tensor_reader *r, const flat_buffer *buffer,
                                         const param_table *params, moiety_error *err)
{
    const model_spec *stored = &buffer->plan->params->spec;
    const bool has_tokens = params->spec.family->task == TASK_LANGUAGE_MODEL;
    *r = (tensor_reader){.params = params,
                         .contents =
                             has_adapters(buffer->plan->params) ? CONTENTS_ALL : CONTENTS_BASE,
                         .buffer = buffer,
                         .new_tokens = has_tokens ? params->spec.vocab - stored->vocab : 0};
    return r->new_tokens < 0
               ? refuse_smaller_vocab(params->spec.vocab, stored->vocab, "the copied model", err)
               : check_buffer(r, err);
}

void reader_close(tensor_reader *r)
{
    text_list_clear(&r->files);
    free(r->sources);
    free(r->checksums);
    *r = (tensor_reader){0};
}
