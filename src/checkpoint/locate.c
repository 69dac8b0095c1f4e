/* Finding where each of a model's tensors lies in a folder, and refusing folders that do not fit.
 */
#include "checkpoint/reader.h"

#include "checkpoint/listing.h"

#include <stdlib.h>
#include <string.h>

shape entry_shape(const catalog_entry *entry)
{
    return entry_is_gain(entry) ? (shape){1, {entry->cols}}
                                : (shape){2, {entry->rows, entry->cols}};
}

typedef struct {
    tensor_reader *reader;
    json_t *entry_of; /* by name; a stacked name gives the first entry in it */
    size_t file;
} search;

static moiety_status index_names(search *s, moiety_error *err)
{
    const catalog *c = s->reader->catalog;
    moiety_status status = MOIETY_OK;
    for (int64_t i = c->count - 1; !status && i >= 0; i--) {
        const char *stacked = c->spec.family->stacked_names[c->entries[i].role];
        json_put(s->entry_of, catalog_name(c, i).text, json_integer(i), &status, err);
        if (stacked)
            json_put(s->entry_of, entry_name_from(stacked, &c->entries[i]).text, json_integer(i),
                     &status, err);
    }
    return status;
}

static moiety_status check_tensor(const char *path, const stored_tensor *found, shape wanted,
                                  moiety_error *err)
{
    if (found->type == TYPE_OTHER)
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
    const search *s = user;
    tensor_reader *r = s->reader;
    const catalog *c = r->catalog;
    const char *path = r->files.items[s->file];
    const tensor_source source = {true, s->file, found->type, found->offset};
    if (text_ends_with(found->name, "rotary_emb.inv_freq"))
        return MOIETY_OK; /* a table, not a weight */
    if (c->spec.tied && strcmp(found->name, c->spec.family->names[ROLE_HEAD]) == 0) {
        r->spare_head = source;
        return check_tensor(path, found, entry_shape(&c->entries[0]), err);
    }
    const json_t *known = json_object_get(s->entry_of, found->name);
    if (!known)
        return REFUSE(err,
                      "%s holds %s, for which the model has no place; use the config that belongs "
                      "to these weights",
                      path, found->name);

    /* A stacked tensor is the catalog's neighbouring entries, end to end. */
    const int64_t first = json_integer_value(known);
    const catalog_entry *entry = &c->entries[first];
    const bool stacked =
        entry->expert >= 0 && strcmp(found->name, catalog_name(c, first).text) != 0;
    const int64_t parts = entry->role == ROLE_EXPERT_GATE ? 2 : 1, experts = c->spec.moe.experts;
    const shape wanted =
        stacked ? (shape){3, {experts, parts * entry->rows, entry->cols}} : entry_shape(entry);
    const moiety_status status = check_tensor(path, found, wanted, err);
    for (int64_t i = 0; !status && i < (stacked ? parts * experts : 1); i++) {
        if (r->sources[first + i].found)
            return REFUSE(err, "%s holds %s, which %s holds already; keep one", path,
                          catalog_name(c, first + i).text,
                          r->files.items[r->sources[first + i].file]);
        r->sources[first + i] = source;
        r->sources[first + i].offset += i * entry_size(entry) * (int64_t)number_size(found->type);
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
    for (int64_t i = 0; i < r->catalog->count; i++) {
        if (!r->sources[i].found && missing++ == 0) first = i;
    }
    if (!missing) return MOIETY_OK;
    error_set(err, "%s lacks the tensor %s", r->files.count == 1 ? r->files.items[0] : folder,
              catalog_name(r->catalog, first).text);
    if (missing > 1) error_append(err, " and %lld more", (long long)missing - 1);
    if (missing == 1 && r->catalog->entries[first].role == ROLE_HEAD)
        error_append(
            err, "; if the head is the embedding, set tie_word_embeddings to true in the config");
    else
        error_append(err,
                     "; download the model again, or use the config that belongs to these weights");
    return MOIETY_BAD_INPUT;
}

moiety_status reader_open(tensor_reader *r, const char *folder, const char *stem, const catalog *c,
                          moiety_error *err)
{
    *r = (tensor_reader){.catalog = c, .sources = calloc((size_t)c->count, sizeof *r->sources)};
    search s = {r, json_object(), 0};
    moiety_status status = r->sources ? index_names(&s, err) : FAIL_MEMORY(err);
    if (!status) status = list_tensor_files(&r->files, folder, stem, err);
    for (; !status && s.file < r->files.count; s.file++) {
        input_file file;
        status = input_open(&file, r->files.items[s.file], err);
        if (!status) status = safetensors_visit(&file, record, &s, err);
        input_close(&file);
    }
    json_decref(s.entry_of);
    return status ? status : check_complete(r, folder, err);
}

moiety_status reader_open_store(tensor_reader *r, const store *whole, const catalog *c,
                                moiety_error *err)
{
    *r = (tensor_reader){.catalog = c, .whole = whole};
    const catalog *theirs = whole->placement->catalog;
    for (int64_t i = 0; i < c->count; i++) {
        if (theirs->count != c->count ||
            strcmp(catalog_name(c, i).text, catalog_name(theirs, i).text) != 0 ||
            !shape_equal(entry_shape(&c->entries[i]), entry_shape(&theirs->entries[i])))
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
