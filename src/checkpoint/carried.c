/* Finding, holding and reading a model's carried tensors. */
#include "checkpoint/carried.h"

#include "base/checksum.h"
#include "checkpoint/float_towers.h"

#include <fcntl.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { CHUNK = 1 << 18 };

struct carried_tensors {
    atomic_int references;
    listed_tensor *tensors;
    uint64_t *checksums; /* of each tensor, as if it were a file */
    int64_t count;
    text_list strings; /* owns the tensors' names and dtype names */
    input_file *files; /* those without a carried tensor are closed */
    size_t file_count;
    char *memory; /* the bytes of the one file that is in memory, if any */
};

carried_tensors *carried_share(carried_tensors *c)
{
    if (c) atomic_fetch_add(&c->references, 1);
    return c;
}

void carried_release(carried_tensors *c)
{
    if (!c || atomic_fetch_sub(&c->references, 1) > 1) return;
    for (size_t i = 0; i < c->file_count; i++) input_close(&c->files[i]);
    text_list_clear(&c->strings);
    free(c->tensors);
    free(c->checksums);
    free(c->files);
    free(c->memory);
    free(c);
}

int64_t carried_count(const carried_tensors *c)
{
    return c ? c->count : 0;
}

stored_tensor carried_at(const carried_tensors *c, int64_t index)
{
    return c->tensors[index].stored;
}

static moiety_status read_and_hash(const carried_tensors *c, int64_t index, range bytes, void *to,
                                   running_checksum *sum, moiety_error *err)
{
    const listed_tensor *t = &c->tensors[index];
    if (bytes.begin == 0) *sum = (running_checksum){0};
    const moiety_status status = input_read(&c->files[t->file], t->stored.offset + bytes.begin, to,
                                            (size_t)bytes.count, err);
    if (!status) running_checksum_add(sum, to, (size_t)bytes.count);
    return status;
}

moiety_status carried_read(const carried_tensors *c, int64_t index, range bytes, void *to,
                           running_checksum *sum, moiety_error *err)
{
    const listed_tensor *t = &c->tensors[index];
    const moiety_status status = read_and_hash(c, index, bytes, to, sum, err);
    if (status || range_end(bytes) < t->stored.bytes ||
        running_checksum_result(sum).sum == c->checksums[index])
        return status;
    return FAIL(err, MOIETY_IO_FAILED,
                "%s was damaged or overwritten after it was opened, so its tensor %s cannot be "
                "carried over; restore that file",
                c->files[t->file].path, t->stored.name);
}

/* ---- Opening ---- */

static int alignment_of(const stored_tensor *t)
{
    const double size = t->bytes ? (double)t->bytes / shape_elements(t->shape) : 1;
    return size >= 8 ? 8 : size >= 4 ? 4 : size >= 2 ? 2 : 1;
}

static int compare_tensors(const void *first, const void *second)
{
    const stored_tensor *a = &((const listed_tensor *)first)->stored,
                        *b = &((const listed_tensor *)second)->stored;
    const int wider = alignment_of(b) - alignment_of(a);
    return wider ? wider : strcmp(a->name, b->name);
}

/* Makes a new object with the listing's carried tensors, whose files are not open yet. */
static moiety_status select_tensors(carried_tensors **out, const listing *from,
                                    const model_spec *spec, moiety_error *err)
{
    size_t count = 0;
    for (int64_t i = 0; i < from->count; i++)
        count += name_has_prefix(from->tensors[i].stored.name, carried_prefixes(spec));
    if (!count) return MOIETY_OK;
    carried_tensors *c = *out = calloc(1, sizeof *c);
    if (!c) return FAIL_MEMORY(err);
    atomic_init(&c->references, 1);
    c->tensors = calloc(count, sizeof *c->tensors);
    c->checksums = calloc(count, sizeof *c->checksums);
    c->files = calloc(from->files.count, sizeof *c->files);
    if (!c->tensors || !c->checksums || !c->files) return FAIL_MEMORY(err);
    c->file_count = from->files.count;
    for (int64_t i = 0; i < from->count; i++) {
        listed_tensor t = from->tensors[i];
        if (!name_has_prefix(t.stored.name, carried_prefixes(spec))) continue;
        if (text_list_add(&c->strings, err, "%s", t.stored.name) ||
            text_list_add(&c->strings, err, "%s", t.stored.type_name))
            return MOIETY_NO_MEMORY;
        t.stored.name = c->strings.items[c->strings.count - 2];
        t.stored.type_name = c->strings.items[c->strings.count - 1];
        c->tensors[c->count++] = t;
    }
    qsort(c->tensors, count, sizeof *c->tensors, compare_tensors);
    return MOIETY_OK;
}

/* Each rank hashes every n-th tensor. */
static moiety_status compute_checksums(carried_tensors *c, moiety_comm *world, moiety_error *err)
{
    char *chunk = malloc(CHUNK);
    moiety_status status = chunk ? MOIETY_OK : FAIL_MEMORY(err);
    for (int64_t i = moiety_comm_rank(world); !status && i < c->count;
         i += moiety_comm_size(world)) {
        const range all = {0, c->tensors[i].stored.bytes};
        running_checksum sum = {0};
        for (int64_t at = 0; !status && at < all.count; at += CHUNK)
            status = read_and_hash(c, i, range_overlap(all, (range){at, CHUNK}), chunk, &sum, err);
        c->checksums[i] = running_checksum_result(&sum).sum;
    }
    free(chunk);
    comm_sum(world, c->checksums, (size_t)c->count * sizeof *c->checksums,
             "the checksums of the carried tensors");
    return moiety_comm_agree(world, status, err);
}

moiety_status carried_agree(const carried_tensors *c, moiety_comm *world, moiety_error *err)
{
    uint64_t own = 0;
    for (int64_t i = 0; i < carried_count(c); i++) {
        const stored_tensor *t = &c->tensors[i].stored;
        own = checksum_of(t->name, strlen(t->name), own);
        own = checksum_of(t->type_name, strlen(t->type_name), own);
        own = checksum_of(t->shape.length, (size_t)t->shape.axes * sizeof *t->shape.length, own);
    }
    uint64_t total = own;
    comm_sum(world, &total, sizeof total, "the comparison of the carried tensors");
    const moiety_status status =
        total == own * (uint64_t)moiety_comm_size(world)
            ? MOIETY_OK
            : REFUSE(err, "the ranks' copies of the model have different vision towers or "
                          "prediction layers; give every rank the same files");
    return moiety_comm_agree(world, status, err);
}

static moiety_status release_if_failed(carried_tensors **c, moiety_status status)
{
    if (!status) return MOIETY_OK;
    carried_release(*c);
    *c = NULL;
    return status;
}

static moiety_status open_listed(carried_tensors **out, listing *all, const char *folder,
                                 const model_spec *spec, moiety_error *err)
{
    byte_buffer floats = {0};
    moiety_status status = dequantize_towers(all, &floats, folder, carried_prefixes(spec), err);
    if (!status) status = select_tensors(out, all, spec, err);
    carried_tensors *c = *out;
    if (!status && c && floats.size) {
        const size_t last = all->files.count - 1;
        c->memory = floats.bytes;
        status =
            input_from_memory(&c->files[last], all->files.items[last], c->memory, floats.size, err);
    } else {
        buffer_free(&floats);
    }
    for (int64_t i = 0; !status && i < carried_count(c); i++) {
        const size_t file = c->tensors[i].file;
        if (!c->files[file].memory)
            status = input_switch_to(&c->files[file], all->files.items[file], err);
    }
    return status;
}

moiety_status carried_open(carried_tensors **out, const shared_headers *headers, const char *folder,
                           const model_spec *spec, moiety_comm *world, moiety_error *err)
{
    *out = NULL;
    if (!carried_prefixes(spec)) return MOIETY_OK;
    listing all;
    moiety_status status =
        listing_open_shared(&all, headers, folder, part_stem(PART_WEIGHTS, false), err);
    if (!status) status = open_listed(out, &all, folder, spec, err);
    listing_free(&all);
    status = moiety_comm_agree(world, status, err);
    if (!status) status = carried_agree(*out, world, err);
    if (!status && *out) status = compute_checksums(*out, world, err);
    return release_if_failed(out, status);
}

static moiety_status copy_bytes(carried_tensors *c, const listing *from, moiety_error *err)
{
    size_t size = 0;
    for (int64_t i = 0; i < c->count; i++) size += (size_t)c->tensors[i].stored.bytes;
    if (!(c->memory = malloc(size + 1))) return FAIL_MEMORY(err);
    int64_t offset = 0;
    for (listed_tensor *t = c->tensors; t < c->tensors + c->count; t++) {
        memcpy(c->memory + offset, from->open.memory + t->stored.offset, (size_t)t->stored.bytes);
        t->stored.offset = offset;
        offset += t->stored.bytes;
    }
    return input_from_memory(c->files, from->files.items[0], c->memory, size, err);
}

moiety_status carried_copy(carried_tensors **out, const listing *from, const model_spec *spec,
                           moiety_error *err)
{
    *out = NULL;
    moiety_status status = select_tensors(out, from, spec, err);
    if (!status && *out) status = copy_bytes(*out, from, err);
    if (!status && *out) status = compute_checksums(*out, NULL, err);
    return release_if_failed(out, status);
}

/* ---- Writing ---- */

static stored_tensor describe(const tensor_set *set, int64_t index, tensor_name *name)
{
    const carrying_set *s = set->source;
    return index < set->carried_count
               ? carried_at(s->carried, index)
               : s->rest.describe(&s->rest, index - set->carried_count, name);
}

/* Every rank has the files open, so the writer reads them itself. */
static moiety_status gather(const tensor_set *set, int64_t index, range bytes, int writer, void *to,
                            moiety_error *err)
{
    carrying_set *s = set->source;
    if (index >= set->carried_count)
        return s->rest.gather(&s->rest, index - set->carried_count, bytes, writer, to, err);
    return writer == s->rank ? carried_read(s->carried, index, bytes, to, &s->sum, err) : MOIETY_OK;
}

static range sent_bytes(const tensor_set *set, int64_t index, int writer)
{
    const carrying_set *s = set->source;
    return index < set->carried_count
               ? (range){0}
               : s->rest.sent_bytes(&s->rest, index - set->carried_count, writer);
}

void carried_prepend(tensor_set *set, carrying_set *source, const carried_tensors *c, int rank)
{
    if (!c) return;
    *source = (carrying_set){c, *set, rank};
    set->source = source;
    set->describe = describe;
    set->gather = gather;
    set->sent_bytes = sent_bytes;
    set->carried_count = c->count;
    set->count += c->count;
    set->frozen_count += c->count;
}

void carried_follow_links(const carried_tensors *c, const char *folder)
{
    for (size_t i = 0; c && i < c->file_count; i++) {
        const input_file *file = &c->files[i];
        if (!file->path || file->memory) continue;
        const int link = open(path_join(folder, path_name(file->path)).text, O_RDONLY | O_CLOEXEC);
        if (link < 0) continue;
        struct stat old, new;
        if (fstat(file->descriptor, &old) == 0 && fstat(link, &new) == 0 &&
            old.st_dev == new.st_dev && old.st_ino == new.st_ino)
            dup3(link, file->descriptor, O_CLOEXEC);
        close(link);
    }
}

/* ---- Verifying a checkpoint ---- */

moiety_status carried_add_checksums(const tensor_reader *r, const shared_headers *headers,
                                    const char *folder, const char *stem, const moiety_comm *world,
                                    moiety_error *err)
{
    const char *prefixes = carried_prefixes(&r->params->spec);
    if (!prefixes) return MOIETY_OK;
    listing all;
    input_file file = {0};
    moiety_status status = listing_open_shared(&all, headers, folder, stem, err);
    if (!status && all.files.count != r->files.count)
        status = REFUSE(err, "%s changed while it was being read; run the command again", folder);
    for (int64_t i = 0, seen = 0; !status && i < all.count; i++) {
        const listed_tensor *t = &all.tensors[i];
        if (!name_has_prefix(t->stored.name, prefixes) ||
            seen++ % moiety_comm_size(world) != moiety_comm_rank(world))
            continue;
        status = input_switch_to(&file, r->files.items[t->file], err);
        if (!status)
            status = checksum_scan(&file, (range){t->stored.offset, t->stored.bytes},
                                   &r->checksums[t->file], NULL, err);
    }
    input_close(&file);
    listing_free(&all);
    return status;
}
