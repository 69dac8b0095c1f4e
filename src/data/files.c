/* Loading token files, text and JSON Lines into a corpus. */
#include "data/files.h"

#include "data/cache.h"
#include "data/file_list.h"
#include "data/image_files.h"
#include "formats/text_file.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

typedef struct {
    corpus *corpus;
    const data_rules *rules;
    token_cache cache; /* Its encoder is opened when the first file needs it. */
    int64_t tokenized_files, tokenized_ids;
} corpus_loader;

static moiety_status find_raw_layout(integer_layout *layout, const input_file *file,
                                     const data_rules *rules, moiety_error *err)
{
    if (rules->raw_type == 0)
        return REFUSE(err, "%s holds raw ids, whose type is not stored; state the type, as in %s",
                      file->path, rules->raw_type_hint);
    const int size = 1 << (rules->raw_type - 1) % 4;
    *layout = (integer_layout){
        .count = file->size / size, .size = size, .is_signed = rules->raw_type > 4};
    if (file->size % size == 0) return MOIETY_OK;
    return REFUSE(err,
                  "%s has %lld bytes, which is not a multiple of the id size %d; state its true "
                  "type, or copy it again",
                  file->path, (long long)file->size, size);
}

static moiety_status add_ids(const corpus_loader *loader, const input_file *file, bool raw,
                             moiety_error *err)
{
    integer_layout layout = {0};
    invalid_id invalid = {-1};
    const long long vocab = loader->rules->vocab;
    moiety_status status = raw ? find_raw_layout(&layout, file, loader->rules, err)
                               : npy_read_layout(&layout, file, err);
    if (!status && loader->corpus)
        status = stream_add(&loader->corpus->stream, file, layout, vocab, &invalid, err);
    if (status || invalid.index < 0) return status;
    error_set(err, layout.is_signed ? "%s: id %lld" : "%s: id %llu", file->path,
              (long long)invalid.id);
    error_append(err,
                 " at index %lld is outside the vocabulary, 0 to %lld; %stokenize with this "
                 "model's tokenizer, or raise vocab_size",
                 (long long)invalid.index, vocab - 1, raw ? "state the file's true type, " : "");
    return MOIETY_BAD_INPUT;
}

static moiety_status add_text(const corpus_loader *loader, token_stream *stream, const char *source,
                              const input_file *file, integer_layout layout, moiety_error *err)
{
    invalid_id invalid;
    const long long vocab = loader->rules->vocab;
    const moiety_status status = stream_add(stream, file, layout, vocab, &invalid, err);
    loader->corpus->has_text |= layout.count > 0;
    if (status || invalid.index < 0) return status;
    if (layout.size == 1)
        return REFUSE(err,
                      "%s: byte %lld at offset %lld is outside the vocabulary of %lld; text "
                      "needs a vocab_size of 256",
                      source, (long long)invalid.id, (long long)invalid.index, vocab);
    return REFUSE(err,
                  "%s has the token id %lld, of the tokenizer's %lld, and the model's "
                  "vocabulary is %lld; use the model's own tokenizer, or raise vocab_size; if "
                  "tokenizer_config.json adds that token, name a copy of the tokenizer without it",
                  source, (long long)invalid.id,
                  (long long)encoder_vocab_size(loader->cache.encoder), vocab);
}

static moiety_status add_examples(corpus *c, const cached_ids *cached, moiety_error *err)
{
    example *all =
        realloc(c->examples, (size_t)(c->example_count + cached->examples) * sizeof *all);
    if (!all) return FAIL_MEMORY(err);
    c->examples = all;
    const moiety_status status = cache_read_examples(cached, all + c->example_count, err);
    for (int64_t i = 0; !status && i < cached->examples; i++)
        all[c->example_count++].ids.begin += c->example_ids.length;
    return status;
}

static moiety_status add_cached(corpus_loader *loader, const input_file *file, moiety_error *err)
{
    corpus *c = loader->corpus;
    cached_ids cached;
    moiety_status status = cache_open(&cached, &loader->cache, file, err);
    loader->tokenized_files += cached.is_new;
    loader->tokenized_ids += cached.is_new ? cached.ids.count : 0;
    if (!status && c && cached.examples) status = add_examples(c, &cached, err);
    if (!status && c)
        status = add_text(loader, cached.examples ? &c->example_ids : &c->stream, file->path,
                          &cached.file, cached.ids, err);
    input_close(&cached.file);
    return status;
}

static bool holds_ids(const char *path)
{
    return text_ends_with(path, ".npy") || text_ends_with(path, ".bin");
}

static moiety_status note_misnamed(const data_rules *rules, const char *path, const char *start,
                                   moiety_error *err)
{
    const bool like_record =
        *start == '{' && (strstr(start, "\"text\"") || strstr(start, "\"prompt\""));
    if (!rules->notes || !like_record || is_json_lines_path(path)) return MOIETY_OK;
    return text_list_add(rules->notes, err,
                         "%s starts like JSON Lines, but is read as plain text "
                         "unless its name ends in .jsonl",
                         path);
}

static moiety_status add_file(corpus_loader *loader, const input_file *file, moiety_error *err)
{
    const data_rules *rules = loader->rules;
    char start[16] = {0};
    moiety_status status =
        input_read(file, 0, start, (size_t)min_i64(file->size, sizeof start - 1), err);
    const bool is_npy = memcmp(start, NPY_MAGIC, NPY_MAGIC_SIZE) == 0;
    if (status) return status;
    if (is_npy || holds_ids(file->path))
        return add_ids(loader, file, !is_npy && text_ends_with(file->path, ".bin"), err);

    if ((status = note_misnamed(rules, file->path, start, err))) return status;
    if (!loader->cache.encoder)
        status = encoder_open(&loader->cache.encoder, rules->tokenizer, rules->end_id, err);
    if (status) {
        error_prefix(err, "%s needs the tokenizer", file->path);
        return status;
    }
    bool is_verbatim;
    if (encoder_is_verbatim(&is_verbatim, loader->cache.encoder, file->path, err))
        return MOIETY_NO_MEMORY;
    if (!is_verbatim) return add_cached(loader, file, err);
    if (rules->progress) rules->progress->total -= file->size;
    return loader->corpus ? add_text(loader, &loader->corpus->stream, file->path, file,
                                     (integer_layout){.count = file->size, .size = 1}, err)
                          : MOIETY_OK;
}

moiety_status corpus_open_files(corpus *c, const text_list *paths, const data_rules *rules,
                                moiety_error *err)
{
    corpus_loader loader = {
        .corpus = c,
        .rules = rules,
        .cache = {.folder = rules->cache, .threads = rules->threads, .progress = rules->progress}};
    if (c) *c = (corpus){0};
    moiety_status status = MOIETY_OK;
    for (size_t i = 0; rules->progress && i < paths->count; i++) {
        struct stat info;
        if (!holds_ids(paths->items[i]) && stat(paths->items[i], &info) == 0)
            rules->progress->total += info.st_size;
    }
    for (size_t i = 0; !status && i < paths->count; i++) {
        input_file file;
        status = input_open(&file, paths->items[i], err);
        if (!status) status = add_file(&loader, &file, err);
        input_close(&file);
    }
    if (!status && rules->notes && loader.tokenized_files)
        status =
            text_list_add(rules->notes, err, "tokenized %s%s into %lld ids, which are kept in %s",
                          paths->items[0], paths->count > 1 ? " and the other files" : "",
                          (long long)loader.tokenized_ids, rules->cache);
    encoder_free(loader.cache.encoder);
    return status;
}

moiety_status corpus_open(corpus *c, const text_list *patterns, const data_rules *rules,
                          moiety_error *err)
{
    *c = (corpus){0};
    text_list paths;
    moiety_status status = data_files_list(&paths, patterns, expand_data_path, err);
    if (!status) status = corpus_open_files(c, &paths, rules, err);
    text_list_clear(&paths);
    return status;
}

void corpus_close(corpus *c)
{
    stream_close(&c->stream);
    stream_close(&c->example_ids);
    free(c->examples);
    images_close(&c->images);
    *c = (corpus){0};
}
