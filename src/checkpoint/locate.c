/* Finding where each of a model's tensors lies in a folder, and refusing folders that do not fit.
 */
#include "checkpoint/reader.h"

#include "checkpoint/listing.h"

#include <stdlib.h>
#include <string.h>

static shape shape_as(const param_table *c, int64_t index, bool stacked)
{
    const param_info *entry = &c->entries[index];
    const image_form *image = &c->spec.image;
    const bool is_vector = kind_of(entry) != KIND_MATRIX;
    if (entry->role == ROLE_EMBEDDING && is_classifier(&c->spec))
        return (shape){4, {entry->rows, image->channels, image->kernel, image->kernel}};
    if (!stacked || entry->expert < 0)
        return is_vector ? (shape){1, {entry->cols}} : (shape){2, {entry->rows, entry->cols}};
    const int64_t experts = c->spec.moe.experts,
                  parts = params_stacked_with(c, index).count / experts;
    if (is_vector) return (shape){2, {experts, entry->cols}};
    return (shape){3, {experts, parts * entry->rows, entry->cols}};
}

shape saved_shape(const param_table *c, int64_t index)
{
    return shape_as(c, index, c->spec.family->saves_stacked);
}

typedef struct {
    tensor_reader *reader;
    json_object *entry_of; /* by name; a stacked name gives the first entry in it */
    size_t file;
    tensor_name draft_mark, past_last; /* the start of the names in a layer after the last */
    bool has_draft_mark;
    moiety_error draft; /* the refusal of such a name, which stands unless the mark is found */
} search;

static bool is_wanted(const tensor_reader *r, int64_t index)
{
    return !r->trainable_only || param_is_trainable(&r->param_table->entries[index]);
}

static moiety_status index_names(search *s, const char *folder, moiety_error *err)
{
    const param_table *c = s->reader->param_table;
    const family *f = c->spec.family;
    enum { BYTES_EACH = 200 };
    moiety_status status =
        require_room(folder, (double)c->count * BYTES_EACH,
                     "use the config that belongs to these weights, or more memory", err);
    for (int64_t i = c->count - 1; !status && i >= 0; i--) {
        const char *stacked = role_stacked_name(f, c->entries[i].role);
        if (!is_wanted(s->reader, i)) continue;
        json_object_object_add(s->entry_of, param_saved_name(c, i).text, json_object_new_int64(i));
        if (stacked)
            json_object_object_add(s->entry_of, param_name_from(stacked, &c->entries[i]).text,
                                   json_object_new_int64(i));
    }
    const param_info after = {.layer = (int32_t)c->spec.layers};
    if (f->draft_mark) s->draft_mark = param_name_from(f->draft_mark, &after);
    s->past_last = param_name_from("model.layers.#.", &after);
    return status;
}

static moiety_status record_stranger(search *s, const char *name, moiety_error *err)
{
    const bool may_be_draft =
        *s->draft_mark.text && strncmp(name, s->past_last.text, strlen(s->past_last.text)) == 0;
    s->has_draft_mark |= strcmp(name, s->draft_mark.text) == 0;
    error_set(may_be_draft ? &s->draft : err,
              "%s holds %s, for which the model has no place; use the config that belongs "
              "to these weights",
              s->reader->files.items[s->file], name);
    return may_be_draft ? MOIETY_OK : MOIETY_BAD_INPUT;
}

static moiety_status check_tensor(const char *path, const stored_tensor *found, shape wanted,
                                  moiety_error *err)
{
    if (found->type == DTYPE_OTHER)
        return REFUSE(err, "%s: %s is of type %s; use weights in F32, BF16 or F16", path,
                      found->name, found->type_name);
    if (!shape_equal(found->shape, wanted))
        return REFUSE(err,
                      "%s: %s has shape %s, but the config gives it %s; use the config that "
                      "belongs to these weights",
                      path, found->name, shape_text(found->shape).text, shape_text(wanted).text);
    return MOIETY_OK;
}

static moiety_status record(void *user, const stored_tensor *found, moiety_error *err)
{
    search *s = user;
    tensor_reader *r = s->reader;
    const param_table *c = r->param_table;
    const char *path = r->files.items[s->file];
    const tensor_source source = {true, s->file, found->type, found->offset};
    if (text_ends_with(found->name, "rotary_emb.inv_freq"))
        return MOIETY_OK; /* a table, not a weight */
    if (c->spec.tied && strcmp(found->name, role_name(c->spec.family, ROLE_HEAD)) == 0) {
        r->spare_head = source;
        return check_tensor(path, found, saved_shape(c, 0), err);
    }
    const json_object *known = json_object_object_get(s->entry_of, found->name);
    if (!known) return record_stranger(s, found->name, err);

    /* A stacked tensor is the catalog's neighbouring entries, end to end. */
    const int64_t first = json_as_int(known);
    const param_info *entry = &c->entries[first];
    const bool stacked =
        c->spec.family->saves_stacked || strcmp(found->name, param_saved_name(c, first).text) != 0;
    const moiety_status status = check_tensor(path, found, shape_as(c, first, stacked), err);
    for (int64_t i = 0; !status && i < (stacked ? params_stacked_with(c, first).count : 1); i++) {
        if (r->sources[first + i].found)
            return REFUSE(err, "%s holds %s, which %s holds already; keep one", path,
                          param_saved_name(c, first + i).text,
                          r->files.items[r->sources[first + i].file]);
        r->sources[first + i] = source;
        r->sources[first + i].offset += i * param_size(entry) * (int64_t)dtype_size(found->type);
    }
    return status;
}

static moiety_status check_complete(tensor_reader *r, const char *folder, moiety_error *err)
{
    /* Of two tied names, safetensors' own helper may keep either. */
    if (!r->sources[0].found) {
        r->sources[0] = r->spare_head;
        r->spare_head.found = false;
    }
    int64_t first = -1, missing = 0;
    for (int64_t i = 0; i < r->param_table->count; i++) {
        if (params_saved_with(r->param_table, i).begin != i) continue;
        if (!r->sources[i].found && is_wanted(r, i) && missing++ == 0) first = i;
    }
    if (!missing) return MOIETY_OK;
    error_set(err, "%s lacks the tensor %s", r->files.count == 1 ? r->files.items[0] : folder,
              param_saved_name(r->param_table, first).text);
    if (missing > 1) error_append(err, " and %lld more", (long long)missing - 1);
    if (missing == 1 && r->param_table->entries[first].role == ROLE_HEAD &&
        !is_classifier(&r->param_table->spec))
        error_append(
            err, "; if the head is the embedding, set tie_word_embeddings to true in the config");
    else
        error_append(err,
                     "; download the model again, or use the config that belongs to these weights");
    return MOIETY_BAD_INPUT;
}

moiety_status reader_open(tensor_reader *r, const char *folder, state_part part,
                          const param_table *c, moiety_error *err)
{
    *r = (tensor_reader){c, !part_is_model(part),
                         .sources = calloc((size_t)c->count, sizeof *r->sources)};
    search s = {r, json_object_new_object(), 0};
    moiety_status status = r->sources ? index_names(&s, folder, err) : FAIL_MEMORY(err);
    if (!status) status = list_tensor_files(&r->files, folder, names_of(part).stem, err);
    for (; !status && s.file < r->files.count; s.file++) {
        input_file file;
        status = input_open(&file, r->files.items[s.file], err);
        if (!status) status = safetensors_visit(&file, record, &s, err);
        input_close(&file);
    }
    json_object_put(s.entry_of);
    if (!status && *s.draft.message && !s.has_draft_mark)
        status = REFUSE(err, "%s", s.draft.message);
    return status ? status : check_complete(r, folder, err);
}

moiety_status reader_open_buffer(tensor_reader *r, const flat_buffer *whole, const param_table *c,
                                 moiety_error *err)
{
    *r = (tensor_reader){.param_table = c, .whole = whole};
    const param_table *theirs = whole->shard_plan->param_table;
    for (int64_t i = 0; i < c->count; i++) {
        if (theirs->count != c->count ||
            strcmp(param_saved_name(c, i).text, param_saved_name(theirs, i).text) != 0 ||
            !shape_equal(saved_shape(c, i), saved_shape(theirs, i)))
            return REFUSE(err, "the config gives the model other tensors than it has; leave its "
                               "sizes as they are");
    }
    return MOIETY_OK;
}

void reader_close(tensor_reader *r)
{
    text_list_clear(&r->files);
    free(r->sources);
    free(r->sums);
    *r = (tensor_reader){0};
}
