/* Finding, verifying and making the files of the token cache. */
#include "data/cache.h"

#include "base/folder.h"
#include "base/machine.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#define PARTIAL ".partial"

/* A file of up to SMALL bytes is verified whenever it is opened, and so need not be synced. */
enum { CACHE_FORMAT = 2, PIECE = 1 << 20, SMALL = 32 << 10, MAX_PARTS = 1 << 24, VERSIONS = 4 };

static file_path path_in_cache(const data_loader *loader, uint64_t key, const char *extension)
{
    char name[sizeof(short_text) + 8];
    snprintf(name, sizeof name, "%s.%s", checksum_text(key).text, extension);
    return path_join(loader->rules.cache, name);
}

static moiety_status checksum_range(uint64_t *value, const data_loader *loader,
                                    const input_file *file, range bytes, moiety_error *err)
{
    checksum *digest = checksum_new();
    char *piece = malloc((size_t)min_i64(PIECE, bytes.count) + 1);
    moiety_status status = digest && piece ? MOIETY_OK : FAIL_MEMORY(err);
    for (int64_t at = bytes.begin; !status && at < range_end(bytes); at += PIECE) {
        const size_t count = (size_t)min_i64(PIECE, range_end(bytes) - at);
        status = input_read(file, at, piece, count, err);
        if (!status) checksum_add(digest, piece, count);
        if (!status) status = loader_add_progress(loader, 0, err);
    }
    if (!status) *value = checksum_value(digest);
    checksum_free(digest);
    free(piece);
    return status;
}

/* ---- Stamps ---- */

typedef struct {
    int64_t part_count;
    uint64_t content;
    uint64_t
        ids_versions[VERSIONS]; /* the latest, since each length and template has an ids_file */
    uint64_t digest;            /* of the fields above */
} stamp;

static uint64_t stamp_key(const source_file *s, int index, int count)
{
    const uint64_t fields[] = {CACHE_FORMAT, s->version, s->rules_hash, (uint64_t)index,
                               index ? (uint64_t)count : 0};
    return checksum_of(fields, sizeof fields, 0);
}

static uint64_t size_key(const source_file *s)
{
    return checksum_of(&s->file.size, sizeof s->file.size, s->rules_hash + CACHE_FORMAT);
}

static bool may_have_parts(const source_file *s)
{
    return !s->holds_ids && s->file.size >= 2 * (int64_t)MIN_PART_BYTES;
}

static bool stamp_read(stamp *out, const data_loader *loader, uint64_t key)
{
    if (!loader->rules.uses_stamps) return false;
    input_file file;
    const bool is_valid = !input_open(&file, path_in_cache(loader, key, "stamp").text, NULL) &&
                          !input_read(&file, 0, out, sizeof *out, NULL) &&
                          out->digest == checksum_of(out, offsetof(stamp, digest), 0) &&
                          out->part_count > 0 && out->part_count <= MAX_PARTS;
    input_close(&file);
    return is_valid;
}

static bool find_stamp(stamp *out, const data_loader *loader, const source_file *s, int index,
                       int count)
{
    return stamp_read(out, loader, stamp_key(s, index, count)) && out->part_count == count;
}

/* A stamp only saves time, so a cache that cannot be written to is still of use. */
static void stamp_write(stamp new_stamp, const data_loader *loader, uint64_t key)
{
    output_file file = {0};
    new_stamp.digest = checksum_of(&new_stamp, offsetof(stamp, digest), 0);
    if (!output_continue(&file, path_in_cache(loader, key, "stamp").text, 0, NULL))
        output_write(&file, &new_stamp, sizeof new_stamp, NULL);
    output_abandon(&file);
}

static void stamp_part(stamp known, const data_loader *loader, const source_file *s, int index,
                       const ids_file *f)
{
    memmove(known.ids_versions + 1, known.ids_versions, (VERSIONS - 1) * sizeof(uint64_t));
    known.ids_versions[0] = input_version(&f->file);
    stamp_write(known, loader, stamp_key(s, index, (int)known.part_count));
    if (index == 0 && may_have_parts(s))
        stamp_write((stamp){known.part_count}, loader, size_key(s));
}

int cache_part_count(const data_loader *loader, const source_file *s)
{
    stamp first;
    const bool is_known = stamp_read(&first, loader, stamp_key(s, 0, 0)) ||
                          (may_have_parts(s) && stamp_read(&first, loader, size_key(s)) &&
                           file_is_divisible(&s->file, s->format));
    return is_known ? (int)first.part_count : 0;
}

/* ---- Finding a part ---- */

/* What a part's ids depend on is known only once it has been read. So it is stored under the name
 * for its own scope, and is looked for under each. */
typedef enum { ANY_RUN, SAME_LENGTH, SAME_LENGTH_AND_TEMPLATE, SCOPE_COUNT } scope;

static scope scope_of(record_form form)
{
    if (form_is_chat(form)) return SAME_LENGTH_AND_TEMPLATE;
    return form_is_example(form) ? SAME_LENGTH : ANY_RUN;
}

static file_path ids_path(const data_loader *loader, const source_file *s, uint64_t content,
                          scope in)
{
    const chat_renderer *chat = in == SAME_LENGTH_AND_TEMPLATE ? loader->encoder.chat : NULL;
    const uint64_t fields[] = {CACHE_FORMAT,
                               content,
                               s->rules_hash,
                               in,
                               in == ANY_RUN ? 0 : (uint64_t)loader->rules.seq_len,
                               chat ? chat_renderer_fingerprint(chat) : 0};
    return path_in_cache(loader, checksum_of(fields, sizeof fields, 0), "ids");
}

static bool open_existing(ids_file *out, const data_loader *loader, const source_file *s,
                          uint64_t content)
{
    for (scope in = ANY_RUN; in < SCOPE_COUNT; in++) {
        if (!input_open(&out->file, ids_path(loader, s, content, in).text, NULL) &&
            ids_file_read_footer(out) && out->footer.is_external == s->holds_ids)
            return true;
        input_close(&out->file);
    }
    return false;
}

static bool is_intact(const ids_file *f, const data_loader *loader)
{
    uint64_t digest = 0;
    const range bytes = {0, f->file.size - (int64_t)sizeof digest};
    return !checksum_range(&digest, loader, &f->file, bytes, NULL) && digest == f->footer.digest;
}

static bool is_stamped(const ids_file *f, const data_loader *loader, const stamp *known)
{
    const uint64_t version = input_version(&f->file);
    bool is_known = false;
    for (int i = 0; i < VERSIONS; i++) is_known |= known->ids_versions[i] == version;
    return is_known && (f->file.size > SMALL || is_intact(f, loader));
}

bool cache_is_current(const data_loader *loader, const source_file *s, int index, int count)
{
    stamp known;
    ids_file f = {0};
    const bool is_current = find_stamp(&known, loader, s, index, count) &&
                            open_existing(&f, loader, s, known.content) &&
                            is_stamped(&f, loader, &known);
    input_close(&f.file);
    return is_current;
}

/* Scanning ids costs no more than a checksum of them, and the rows of a columnar file have no range
 * of bytes. So such parts are known by the file's version instead of their content. */
static moiety_status checksum_content(uint64_t *content, const data_loader *loader,
                                      const source_file *s, const file_part *part,
                                      moiety_error *err)
{
    uint64_t fields[] = {s->version, (uint64_t)part->index, (uint64_t)part->count};
    moiety_status status = MOIETY_OK;
    if (!s->holds_ids && (part->count == 1 || !format_is_columnar(s->format))) {
        status = checksum_range(&fields[0], loader, &s->file, part->bytes, err);
        fields[1] = (uint64_t)part->continued_steps;
        fields[2] = (uint64_t)(part->is_first + 2 * part->is_last);
    }
    *content = checksum_of(fields, sizeof fields, 0);
    return status;
}

/* ---- Making a part ---- */

static moiety_status require_unchanged(const source_file *s, moiety_error *err)
{
    if (path_version(s->file.path) == s->version) return MOIETY_OK;
    return REFUSE(err, "%s changed while it was read; start again once it is complete",
                  s->file.path);
}

/* The file is opened for reading at once, so it stays readable if it is renamed or deleted. */
static moiety_status write_file(ids_file *out, data_loader *loader, const source_file *s,
                                const file_part *part, const char *path, bool is_temporary,
                                moiety_error *err)
{
    ids_writer w;
    moiety_status status =
        ids_writer_open(&w, path, is_temporary ? NULL : loader->rules.cache, err);
    if (!status) status = input_open(&out->file, path, err);
    if (is_temporary) unlink(path);
    if (!status) status = source_write_part(&w, s, loader, part, err);
    if (!status) status = ids_writer_finish(&w, err);
    if (!status) out->file.size = lseek(w.file.descriptor, 0, SEEK_CUR);
    if (!status && loader->rules.uses_stamps && out->file.size > SMALL)
        status = output_sync(&w.file, err);
    out->footer = w.footer;
    ids_writer_close(&w);
    return status;
}

static moiety_status write_to_memory(ids_file *out, data_loader *loader, const source_file *s,
                                     const file_part *part, moiety_error *err)
{
    const int descriptor = memfd_create("moiety-checksums", MFD_CLOEXEC);
    if (descriptor < 0) return FAIL_IO(err, "keep the checksums of", s->file.path);
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", descriptor);
    const moiety_status status = write_file(out, loader, s, part, path, true, err);
    close(descriptor);
    return status;
}

static moiety_status write_temporary(ids_file *out, data_loader *loader, const source_file *s,
                                     const file_part *part, moiety_error *err)
{
    file_path path;
    moiety_status status = make_temporary_file(&path, NULL, err);
    if (!status) status = write_file(out, loader, s, part, path.text, true, err);
    if (status == MOIETY_IO_FAILED) error_append(err, "; TMPDIR names another folder for the ids");
    return status;
}

static moiety_status write_to_cache(ids_file *out, data_loader *loader, const source_file *s,
                                    const file_part *part, uint64_t content, moiety_error *err)
{
    char name[96];
    snprintf(name, sizeof name, "%.32s-%s" PARTIAL,
             path_name(ids_path(loader, s, content, ANY_RUN).text),
             checksum_text(machine_id() + (uint64_t)getpid()).text);
    const file_path partial = path_join(loader->rules.cache, name);
    file_lock lock = {0}; /* The lock tells cache_sweep that the writer is alive. */
    moiety_status status = folder_make(loader->rules.cache, err);
    if (!status) status = lock_take(&lock, partial.text, &(bool){false}, err);
    if (!status) status = write_file(out, loader, s, part, partial.text, false, err);
    if (!status) status = require_unchanged(s, err);
    if (!status && path_exists(partial.text))
        status = path_move(
            partial.text, ids_path(loader, s, content, scope_of(out->footer.facts.form)).text, err);
    if (status) unlink(partial.text);
    lock_release(&lock);
    if (status == MOIETY_IO_FAILED)
        error_append(err, "; token ids are cached in %s, and data.cache names another folder",
                     loader->rules.cache);
    return status;
}

/* `known` is the part's stamp, or NULL. */
static moiety_status verify_or_write(ids_file *out, data_loader *loader, const source_file *s,
                                     const file_part *part, const stamp *known, moiety_error *err)
{
    uint64_t content = known ? known->content : 0;
    if (loader->rules.uses_stamps) input_await_new_version(&s->file);
    moiety_status status = known ? MOIETY_OK : checksum_content(&content, loader, s, part, err);
    if (status) return status;
    if (open_existing(out, loader, s, content) && is_intact(out, loader)) {
        if (loader->rules.progress) loader->rules.progress->total -= s->file.size / part->count;
        status = require_unchanged(s, err);
    } else {
        input_close(&out->file);
        status = write_to_cache(out, loader, s, part, content, err);
    }
    if (!status && loader->rules.uses_stamps)
        stamp_part(known ? *known : (stamp){part->count, content}, loader, s, part->index, out);
    return status;
}

static moiety_status open_or_make(ids_file *out, data_loader *loader, const source_file *s,
                                  int index, int count, moiety_error *err)
{
    stamp known;
    const bool has_stamp = find_stamp(&known, loader, s, index, count);
    if (has_stamp && open_existing(out, loader, s, known.content) &&
        is_stamped(out, loader, &known))
        return MOIETY_OK;
    input_close(&out->file);
    file_part part;
    const moiety_status status = source_find_part(&part, s, loader, index, count, err);
    if (status) return status;
    if (s->holds_ids && !loader->rules.uses_stamps)
        return write_to_memory(out, loader, s, &part, err);
    if (!loader->rules.cache) return write_temporary(out, loader, s, &part, err);
    return verify_or_write(out, loader, s, &part, has_stamp ? &known : NULL, err);
}

moiety_status cache_open(ids_file *out, data_loader *loader, const source_file *s, int index,
                         int count, moiety_error *err)
{
    *out = (ids_file){0};
    const moiety_status status = open_or_make(out, loader, s, index, count, err);
    return status ? status : source_check_ids(s, loader, &out->footer, index, count, err);
}

/* ---- Sweeping ---- */

static bool is_partial_name(const char *name)
{
    int length = 0;
    sscanf(name, "%*16[0-9a-f].ids-%*16[0-9a-f]" PARTIAL "%n", &length);
    return length > 0 && name[length] == '\0';
}

/* On a file system without locks, this can delete a running job's file. That job still has the file
 * open. */
void cache_sweep(const char *folder)
{
    text_list names = {0};
    folder_list(folder, &names, NULL);
    for (size_t i = 0; i < names.count; i++) {
        if (!is_partial_name(names.items[i])) continue;
        const file_path path = path_join(folder, names.items[i]);
        file_lock lock = {0};
        lock_take(&lock, path.text, &(bool){false}, NULL);
        if (lock.held) unlink(path.text);
        lock_release(&lock);
    }
    text_list_clear(&names);
}
