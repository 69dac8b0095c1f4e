/* Dividing the reading of safetensors headers among the ranks, and all-gathering their entries. */
#include "checkpoint/shared_headers.h"

#include "base/buffer.h"
#include "base/checksum.h"

#include <stdlib.h>

#define WHAT "the exchange of the tensor files' headers"

enum { WORD = sizeof(int64_t) };

/* An encoded tensor. The lengths of its axes follow, and then its name and its dtype's name, each
 * with a NUL. All that is padded to whole words. */
typedef struct {
    int64_t offset, bytes;
    int32_t file, axes;
} entry_start;

typedef struct {
    byte_buffer entries;
    int32_t file;
} encoder;

static moiety_status encode(void *user, const stored_tensor *t, moiety_error *err)
{
    encoder *e = user;
    byte_buffer *b = &e->entries;
    buffer_add(b, &(entry_start){t->offset, t->bytes, e->file, t->shape.axes}, sizeof(entry_start));
    buffer_add(b, t->shape.length, (size_t)t->shape.axes * WORD);
    buffer_add(b, t->name, strlen(t->name) + 1);
    buffer_add(b, t->type_name, strlen(t->type_name) + 1);
    buffer_add(b, &(int64_t){0}, (WORD - b->size % WORD) % WORD);
    return buffer_status(b, err);
}

/* Returns the bytes of the encoded tensor. */
static int64_t decode(listed_tensor *out, const char *entry)
{
    entry_start start;
    memcpy(&start, entry, sizeof start);
    *out = (listed_tensor){{.offset = start.offset, .bytes = start.bytes, .shape.axes = start.axes},
                           (size_t)start.file};
    stored_tensor *t = &out->stored;
    memcpy(t->shape.length, entry + sizeof start, (size_t)start.axes * WORD);
    t->name = entry + sizeof start + (size_t)start.axes * WORD;
    t->type_name = t->name + strlen(t->name) + 1;
    t->type = dtype_named(t->type_name);
    return round_up(t->type_name + strlen(t->type_name) + 1 - entry, WORD);
}

/* Collective: any other failure than a lack of memory is left for listing_open to report. */
static moiety_status agree_on_memory(moiety_comm *world, moiety_status status, moiety_error *err)
{
    return moiety_comm_agree(world, status == MOIETY_NO_MEMORY ? FAIL_MEMORY(err) : MOIETY_OK, err);
}

/* Appends the name of each of the set's files, followed by a slash. */
static moiety_status join_file_names(byte_buffer *names, tensor_set_place place)
{
    text_list files = {0};
    const moiety_status status = list_tensor_files(&files, place.folder, place.stem, NULL);
    for (size_t i = 0; !status && i < files.count; i++)
        buffer_format(names, "%s/", path_name(files.items[i]));
    text_list_clear(&files);
    return status ? status : buffer_status(names, NULL);
}

/* Collective: lists the files that rank 0 finds, in this rank's folder. */
static moiety_status share_file_names(text_list *files, tensor_set_place place, moiety_comm *world,
                                      moiety_error *err)
{
    byte_buffer own = {0};
    char *names = NULL;
    moiety_status status = agree_on_memory(
        world, moiety_comm_rank(world) == 0 ? join_file_names(&own, place) : MOIETY_OK, err);
    if (!status) status = comm_broadcast_text(world, own.size ? own.bytes : "", &names, err);
    const file_path stem = path_join(place.folder, place.stem);
    const int folder_length = (int)(path_name(stem.text) - stem.text);
    for (const char *name = names; !status && *name; name = strchr(name, '/') + 1)
        status = text_list_add(files, err, "%.*s%.*s", folder_length, stem.text,
                               (int)strcspn(name, "/"), name);
    buffer_free(&own);
    free(names);
    return moiety_comm_agree(world, status, err);
}

/* Collective: fails on at least one rank, unless all ranks have the same index and files. No two
 * copies of a file have the same version. */
static moiety_status check_same_files(const text_list *files, tensor_set_place place,
                                      moiety_comm *world)
{
    file_path index;
    const moiety_status status = find_file_or_index(&index, place.folder, place.stem, NULL);
    uint64_t own = status ? 0 : path_version(index.text);
    for (size_t i = 0; i < files->count; i++)
        own = checksum_of(&(uint64_t){path_version(files->items[i])}, sizeof own, own);
    uint64_t total = own;
    comm_sum(world, &total, sizeof total, WHAT);
    if (status) return status;
    return total == own * (uint64_t)moiety_comm_size(world) ? MOIETY_OK : MOIETY_BAD_INPUT;
}

/* Encodes the tensors of some files, and sets the encoded size of each of those files. */
static moiety_status read_headers(encoder *e, int64_t *sizes, const text_list *files, range own)
{
    input_file file = {0};
    moiety_status status = MOIETY_OK;
    for (e->file = (int32_t)own.begin; !status && e->file < range_end(own); e->file++) {
        const size_t before = e->entries.size;
        status = input_switch_to(&file, files->items[e->file], NULL);
        if (!status) status = safetensors_visit(&file, encode, e, NULL);
        sizes[e->file] = (int64_t)(e->entries.size - before);
    }
    input_close(&file);
    return status;
}

/* Collective: concatenates the ranks' entries. `sizes` are those of all files. */
static moiety_status gather_entries(shared_headers *h, const byte_buffer *own, const int64_t *sizes,
                                    moiety_comm *world, moiety_error *err)
{
    const range own_files = headers_of_this_rank(h->files.count, world);
    int64_t own_offset = 0;
    for (int64_t i = 0; i < (int64_t)h->files.count; i++) {
        h->bytes += sizes[i];
        if (i < own_files.begin) own_offset += sizes[i];
    }
    h->entries = calloc((size_t)h->bytes + 1, 1);
    if (h->entries && own->size) memcpy(h->entries + own_offset, own->bytes, own->size);
    const moiety_status status =
        moiety_comm_agree(world, h->entries ? MOIETY_OK : FAIL_MEMORY(err), err);
    if (status) return status;
    comm_sum(world, h->entries, (size_t)h->bytes, WHAT);
    return comm_status(world, err);
}

/* Collective: leaves `h->entries` NULL if any rank cannot read its headers. */
static moiety_status share_entries(shared_headers *h, tensor_set_place place, moiety_comm *world,
                                   moiety_error *err)
{
    const size_t count = h->files.count;
    moiety_status own = place.may_be_copies ? check_same_files(&h->files, place, world) : MOIETY_OK;
    int64_t *sizes = calloc(count + 1, sizeof *sizes); /* followed by the number of failed ranks */
    encoder e = {0};
    if (!sizes) own = MOIETY_NO_MEMORY;
    if (!own) own = read_headers(&e, sizes, &h->files, headers_of_this_rank(count, world));
    moiety_status status = agree_on_memory(world, own, err);
    if (!status && sizes) {
        sizes[count] = own != MOIETY_OK;
        comm_sum(world, sizes, (count + 1) * sizeof *sizes, WHAT);
        status = comm_status(world, err);
        if (!status && !sizes[count]) status = gather_entries(h, &e.entries, sizes, world, err);
    }
    buffer_free(&e.entries);
    free(sizes);
    return status;
}

moiety_status headers_share(shared_headers *h, tensor_set_place place, moiety_comm *world,
                            moiety_error *err)
{
    if (moiety_comm_size(world) == 1) return MOIETY_OK;
    struct {
        int64_t without_set, without_headers;
    } ranks = {!place.folder, place.folder && !headers_cover(h, place.folder, place.stem)};
    comm_sum(world, &ranks, sizeof ranks, WHAT);
    if (comm_lost(world) || !place.folder || ranks.without_set || !ranks.without_headers)
        return comm_status(world, err);

    headers_free(h);
    moiety_status status = share_file_names(&h->files, place, world, err);
    if (!status && h->files.count) status = share_entries(h, place, world, err);
    if (status || !h->entries) {
        headers_free(h);
        return status;
    }
    h->folder = path_trimmed(place.folder);
    h->stem = place.stem;
    return MOIETY_OK;
}

void headers_free(shared_headers *h)
{
    text_list_clear(&h->files);
    free(h->entries);
    *h = (shared_headers){0};
}

bool headers_cover(const shared_headers *h, const char *folder, const char *stem)
{
    return h && h->stem && strcmp(h->stem, stem) == 0 &&
           strcmp(h->folder.text, path_trimmed(folder).text) == 0;
}

moiety_status listing_open_shared(listing *l, const shared_headers *h, const char *folder,
                                  const char *stem, moiety_error *err)
{
    if (!headers_cover(h, folder, stem)) return listing_open(l, folder, stem, err);
    *l = (listing){0};
    moiety_status status = MOIETY_OK;
    for (size_t i = 0; !status && i < h->files.count; i++)
        status = text_list_add(&l->files, err, "%s", h->files.items[i]);
    for (int64_t at = 0; !status && at < h->bytes;) {
        listed_tensor t;
        at += decode(&t, h->entries + at);
        status = listing_add(l, &t, err);
    }
    if (!status) listing_sort(l);
    return status;
}
