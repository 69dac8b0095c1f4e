/* The cache of token ids. A cache file holds the ids, then the examples, and then a footer. */
#include "data/cache.h"

#include "base/buffer.h"
#include "base/folder.h"
#include "base/machine.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#define PARTIAL ".partial"

enum { CACHE_FORMAT = 1, PIECE = 1 << 20 };

typedef struct {
    int64_t ids, id_size, examples;
    uint64_t digest; /* the checksum of all the bytes before it */
} footer;

static moiety_status checksum_file(uint64_t *value, const input_file *file, int64_t size,
                                   progress_counter *progress, moiety_error *err)
{
    checksum *digest = checksum_new();
    char *piece = malloc(PIECE);
    moiety_status status = digest && piece ? MOIETY_OK : FAIL_MEMORY(err);
    for (int64_t at = 0; !status && at < size; at += PIECE) {
        const size_t count = (size_t)min_i64(PIECE, size - at);
        status = input_read(file, at, piece, count, err);
        if (!status) checksum_add(digest, piece, count);
        progress_add(progress, 0);
    }
    if (!status) *value = checksum_value(digest);
    checksum_free(digest);
    free(piece);
    return status;
}

static void apply_footer(cached_ids *out, const footer *s)
{
    out->ids = (integer_layout){.count = s->ids, .size = (int)s->id_size};
    out->examples = s->examples;
}

/* Checks the footer against the file's size. A matching checksum does not prove that the sizes are
 * valid. */
static bool matches_size(const footer *s, int64_t size)
{
    return (s->id_size == 2 || s->id_size == 4) && s->ids >= 0 && s->ids < size &&
           s->examples >= 0 && s->examples < size &&
           s->ids * s->id_size + s->examples * (int64_t)sizeof(example) + (int64_t)sizeof *s ==
               size;
}

static bool open_if_valid(cached_ids *out, const char *path, progress_counter *progress)
{
    footer s;
    uint64_t digest = 0;
    const input_file *file = &out->file;
    if (input_open(&out->file, path, NULL) || file->size < (int64_t)sizeof s ||
        input_read(file, file->size - (int64_t)sizeof s, &s, sizeof s, NULL) ||
        !matches_size(&s, file->size) ||
        checksum_file(&digest, file, file->size - (int64_t)sizeof digest, progress, NULL) ||
        digest != s.digest) {
        input_close(&out->file);
        return false;
    }
    apply_footer(out, &s);
    return true;
}

typedef struct {
    output_file file;
    checksum *digest;
    footer footer;
    byte_buffer pending, examples;
    progress_counter *progress;
    int64_t reported;
} cache_writer;

static moiety_status flush(cache_writer *w, byte_buffer *bytes, moiety_error *err)
{
    moiety_status status = buffer_status(bytes, err);
    if (status || bytes->size == 0) return status;
    checksum_add(w->digest, bytes->bytes, bytes->size);
    status = output_write(&w->file, bytes->bytes, bytes->size, err);
    bytes->size = 0;
    return status;
}

static moiety_status append_ids(void *user, const encoded_ids *ids, moiety_error *err)
{
    cache_writer *w = user;
    const example next = {{w->footer.ids, ids->count}, ids->prompt_count};
    if (ids->is_record) buffer_add(&w->examples, &next, sizeof next);
    w->footer.examples += ids->is_record;
    w->footer.ids += ids->count;
    for (int64_t i = 0; i < ids->count; i++)
        buffer_add(&w->pending, &ids->ids[i], (size_t)w->footer.id_size);
    return w->pending.size < PIECE ? MOIETY_OK : flush(w, &w->pending, err);
}

static void report_bytes(void *user, int64_t done, int64_t total)
{
    (void)total;
    cache_writer *w = user;
    progress_add(w->progress, done - w->reported);
    w->reported = done;
}

/* Tokenizes `source` into `to`, closes `to`, and describes its content in `out`. */
static moiety_status write_ids(cached_ids *out, const token_cache *cache, const char *source,
                               output_file to, moiety_error *err)
{
    cache_writer w = {.file = to,
                      .digest = checksum_new(),
                      .footer.id_size = encoder_vocab_size(cache->encoder) <= 1 << 16 ? 2 : 4,
                      .progress = cache->progress};
    moiety_status status = w.digest ? MOIETY_OK : FAIL_MEMORY(err);
    if (!status)
        status = encoder_stream(cache->encoder, source, cache->threads,
                                &(id_receiver){append_ids, report_bytes, &w}, err);
    buffer_add(&w.examples, &w.footer, offsetof(footer, digest));
    if (!status) status = flush(&w, &w.pending, err);
    if (!status) status = flush(&w, &w.examples, err);
    if (!status) w.footer.digest = checksum_value(w.digest);
    if (!status) status = output_write(&w.file, &w.footer.digest, sizeof w.footer.digest, err);
    out->file.size = lseek(to.descriptor, 0, SEEK_CUR);
    apply_footer(out, &w.footer);
    out->is_new = true;
    /* No sync is needed: the checksum detects a file that a crash truncated. */
    output_abandon(&w.file);
    buffer_free(&w.pending);
    buffer_free(&w.examples);
    checksum_free(w.digest);
    return status;
}

/* The file is opened for reading at once, so it stays readable if it is renamed or deleted. */
static moiety_status tokenize_to(cached_ids *out, const token_cache *cache, const char *source,
                                 const char *path, moiety_error *err)
{
    output_file to = {0};
    moiety_status status = output_continue(&to, path, 0, err);
    if (!status) status = input_open(&out->file, path, err);
    if (!cache->folder) unlink(path);
    if (!status) return write_ids(out, cache, source, to, err);
    output_abandon(&to);
    return status;
}

static moiety_status tokenize_to_temporary(cached_ids *out, const token_cache *cache,
                                           const char *source, moiety_error *err)
{
    const char *folder = getenv("TMPDIR");
    file_path path = path_join(folder && *folder ? folder : "/tmp", "moiety-XXXXXX");
    const int descriptor = mkstemp(path.text);
    if (descriptor >= 0) close(descriptor);
    const moiety_status status = descriptor < 0 ? FAIL_IO(err, "make", path.text)
                                                : tokenize_to(out, cache, source, path.text, err);
    if (status == MOIETY_IO_FAILED) error_append(err, "; TMPDIR names another folder for the ids");
    return status;
}

static bool is_unchanged(const char *path, const struct stat *before)
{
    struct stat now;
    return stat(path, &now) == 0 && now.st_ino == before->st_ino &&
           now.st_size == before->st_size && now.st_mtim.tv_sec == before->st_mtim.tv_sec &&
           now.st_mtim.tv_nsec == before->st_mtim.tv_nsec;
}

static moiety_status tokenize_to_cache(cached_ids *out, const token_cache *cache,
                                       const char *source, const struct stat *before,
                                       const char *path, moiety_error *err)
{
    char name[96];
    snprintf(name, sizeof name, "%.32s-%s" PARTIAL, path_name(path),
             checksum_text(machine_id() + (uint64_t)getpid()).text);
    const file_path partial = path_join(cache->folder, name);
    file_lock lock = {0}; /* The lock tells cache_sweep that the writer is alive. */
    moiety_status status = folder_make(cache->folder, err);
    if (!status) status = lock_take(&lock, partial.text, &(bool){false}, err);
    if (!status) status = tokenize_to(out, cache, source, partial.text, err);
    if (!status && !is_unchanged(source, before))
        status =
            REFUSE(err, "%s changed while it was read; start again once it is complete", source);
    if (!status && path_exists(partial.text)) status = path_move(partial.text, path, err);
    if (status) unlink(partial.text);
    lock_release(&lock);
    return status;
}

moiety_status cache_open(cached_ids *out, const token_cache *cache, const input_file *source,
                         moiety_error *err)
{
    *out = (cached_ids){0};
    if (!cache->folder) return tokenize_to_temporary(out, cache, source->path, err);
    struct stat before;
    if (fstat(source->descriptor, &before) != 0) return FAIL_IO(err, "read", source->path);
    uint64_t key_parts[] = {CACHE_FORMAT, encoder_fingerprint(cache->encoder), 0};
    moiety_status status = checksum_file(&key_parts[2], source, source->size, cache->progress, err);
    if (status) return status;
    /* The extension decides how the file is read. */
    const char *extension = strchr(path_name(source->path), '.');
    const short_text key = checksum_text(checksum_of(
        key_parts, sizeof key_parts, extension ? checksum_of(extension, strlen(extension), 0) : 0));
    char name[sizeof key.text + 8];
    snprintf(name, sizeof name, "%s.ids", key.text);
    const file_path path = path_join(cache->folder, name);
    if (!open_if_valid(out, path.text, cache->progress))
        return tokenize_to_cache(out, cache, source->path, &before, path.text, err);
    if (cache->progress) cache->progress->total -= source->size;
    return MOIETY_OK;
}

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

moiety_status cache_read_examples(const cached_ids *cached, example *examples, moiety_error *err)
{
    const moiety_status status =
        input_read(&cached->file, cached->ids.count * cached->ids.size, examples,
                   (size_t)cached->examples * sizeof *examples, err);
    int64_t end = 0;
    for (const example *e = examples; !status && e < examples + cached->examples; e++) {
        if (e->ids.begin != end || e->prompt < 0 || e->prompt > e->ids.count ||
            e->ids.count > cached->ids.count - end)
            return REFUSE(err, "%s is damaged; remove it, and it is made again", cached->file.path);
        end += e->ids.count;
    }
    return status;
}
