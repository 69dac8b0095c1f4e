/* Tokenizer files. To the tokenizers library, `bytes` is a byte-level BPE without merges. */
#include "formats/tokenizer.h"

#include "base/checksum.h"
#include "base/file.h"
#include "base/hub.h"
#include "base/integer.h"
#include "formats/encoding.h"
#include "formats/json.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

/* The first two each define a tokenizer; the others only go with one, and the next two name
 * its end token. */
static const char *const file_names[MAX_TOKENIZER_FILES] = {"tokenizer.json",
                                                            "tokenizer.model",
                                                            "tokenizer_config.json",
                                                            "special_tokens_map.json",
                                                            "added_tokens.json",
                                                            "vocab.json",
                                                            "merges.txt",
                                                            "chat_template.jinja"};

static json_t *byte_vocabulary(void)
{
    json_t *vocabulary = json_object();
    for (int byte = 0; byte < BYTE_IDS; byte++) {
        char key[5] = "";
        utf8_encode(byte_spelling((unsigned char)byte), key);
        if (json_object_set_new(vocabulary, key, json_integer(byte)) == 0) continue;
        json_decref(vocabulary);
        return NULL;
    }
    return vocabulary;
}

static json_t *byte_level(void)
{
    return json_pack("{s:s, s:b, s:b, s:b}", "type", "ByteLevel", "add_prefix_space", 0,
                     "trim_offsets", 0, "use_regex", 0);
}

static json_t *byte_tokenizer(void)
{
    return json_pack("{s:s, s:[], s:n, s:o, s:n, s:o, s:{s:s, s:o, s:[]}}", "version", "1.0",
                     "added_tokens", "normalizer", "pre_tokenizer", byte_level(), "post_processor",
                     "decoder", byte_level(), "model", "type", "BPE", "vocab", byte_vocabulary(),
                     "merges");
}

/* Copies the string whose opening quote is at `at`, and returns its end. */
static const char *copy_string(byte_buffer *out, const char *at, const char *end)
{
    const char *close = at + 1, *next;
    while (close < end && *close != '"') close += *close == '\\' && close + 1 < end ? 2 : 1;
    close += close < end;
    for (next = close; next < end && (unsigned char)*next <= ' ';) next++;
    const bool is_key = next < end && *next == ':';
    while (at < close) {
        const bool zero = is_key && close - at >= 6 && memcmp(at, "\\u0000", 6) == 0;
        const size_t size = zero ? 6 : *at == '\\' && at + 1 < close ? 2 : 1;
        buffer_add(out, zero ? ZERO_IN_KEY : at, zero ? strlen(ZERO_IN_KEY) : size);
        at += size;
    }
    return close;
}

static void disguise_zeros(byte_buffer *text)
{
    if (!memmem(text->bytes, text->size, "\\u0000", 6)) return;
    byte_buffer out = {0};
    for (const char *at = text->bytes, *end = at + text->size; at < end;) {
        if (*at == '"')
            at = copy_string(&out, at, end);
        else
            buffer_add(&out, at++, 1);
    }
    buffer_free(text);
    *text = out;
}

moiety_status tokenizer_parse(json_t **out, const tokenizer_file *file, const char *place,
                              moiety_error *err)
{
    *out = NULL;
    byte_buffer text = {0};
    moiety_status status = transcode_all(&text, file->bytes, file->size, place, err);
    if (!status) disguise_zeros(&text);
    if (!status) status = buffer_status(&text, err);
    if (!status) status = json_parse_utf8(out, &text, true, place, LONG_JSON, err);
    buffer_free(&text);
    return status;
}

const tokenizer_file *tokenizer_find(const tokenizer *t, const char *name)
{
    for (int i = 0; i < t->file_count; i++) {
        if (strcmp(t->files[i].name, name) == 0) return &t->files[i];
    }
    return NULL;
}

static bool adds_ids(const json_t *processor)
{
    const json_t *steps = json_object_get(processor, "processors");
    for (size_t i = 0; i < json_array_size(steps); i++) {
        if (adds_ids(json_array_get(steps, i))) return true;
    }
    return json_object_size(json_object_get(processor, "special_tokens")) > 0 ||
           json_object_get(processor, "cls");
}

/* Looks only at what decides the ids, since the library adds keys when it saves a file again. */
static moiety_status recognise(tokenizer *t, const char *path, moiety_error *err)
{
    t->kind = TOKENIZER_OTHER;
    if (t->files[0].name != file_names[0]) return MOIETY_OK;
    json_t *found, *ours = byte_tokenizer();
    moiety_status status = ours ? tokenizer_parse(&found, t->files, path, err) : FAIL_MEMORY(err);
    if (!status) {
        const json_t *model = json_object_get(found, "model");
        const bool same = json_equal(json_object_get(model, "vocab"),
                                     json_object_get(json_object_get(ours, "model"), "vocab")) &&
                          json_equal(json_object_get(found, "pre_tokenizer"),
                                     json_object_get(ours, "pre_tokenizer")) &&
                          json_array_size(json_object_get(model, "merges")) == 0 &&
                          json_array_size(json_object_get(found, "added_tokens")) == 0 &&
                          !json_is_object(json_object_get(found, "normalizer")) &&
                          !adds_ids(json_object_get(found, "post_processor"));
        if (same) t->kind = TOKENIZER_BYTES;
        if (!json_object_get(model, "vocab"))
            status = REFUSE(err, "%s has no model.vocab; give a tokenizer.json", path);
        json_decref(found);
    }
    json_decref(ours);
    return status;
}

/* Text is kept as plain UTF-8, which is all that transformers reads. What is not text stays. */
static moiety_status read_file(tokenizer *t, const char *name, const char *path, moiety_error *err)
{
    tokenizer_file *file = &t->files[t->file_count++];
    file->name = name;
    const moiety_status status =
        file_read_all(path, LONG_JSON.bytes, &file->bytes, &file->size, err);
    byte_buffer text = {0};
    if (status || name == file_names[1] ||
        transcode_all(&text, file->bytes, file->size, path, NULL)) {
        const moiety_status memory = buffer_status(&text, err);
        buffer_free(&text);
        return status ? status : memory;
    }
    free(file->bytes);
    *file = (tokenizer_file){name, text.bytes, text.size};
    return MOIETY_OK;
}

/* Adds those of the files from `first` to `last` in file_names that the folder has. */
static moiety_status read_files(tokenizer *t, const char *folder, int first, int last,
                                moiety_error *err)
{
    moiety_status status = MOIETY_OK;
    for (int i = first; !status && i <= last; i++) {
        const file_path file = path_join(folder, file_names[i]);
        if (path_exists(file.text)) status = read_file(t, file_names[i], file.text, err);
    }
    return status;
}

moiety_status tokenizer_read(tokenizer *t, const char *path, moiety_error *err)
{
    *t = (tokenizer){0};
    moiety_status status = MOIETY_OK;
    if (!path_is_folder(path)) {
        status = read_file(t, file_names[0], path, err);
        if (!status && strcasecmp(path_name(path), file_names[0]) == 0)
            status = read_files(t, path_parent(path).text, 2, 3, err);
        return status ? status : recognise(t, path, err);
    }
    status = read_files(t, path, 0, MAX_TOKENIZER_FILES - 1, err);
    return status || !t->file_count ? status
                                    : recognise(t, path_join(path, file_names[0]).text, err);
}

moiety_status tokenizer_read_named(tokenizer *t, const char *name, moiety_error *err)
{
    *t = (tokenizer){strcmp(name, "bytes") == 0 ? TOKENIZER_BYTES : TOKENIZER_NONE};
    if (t->kind == TOKENIZER_BYTES) return MOIETY_OK;
    const file_path path = hub_resolve(name);
    const moiety_status status =
        path_exists(path.text) ? tokenizer_read(t, path.text, err) : MOIETY_OK;
    if (status || t->kind != TOKENIZER_NONE) return status;
    error_set(err,
              "there is no tokenizer at %.1000s; use bytes, or the path of a tokenizer.json or its "
              "folder",
              path.text);
    hub_append_mend(path.text, err);
    return MOIETY_BAD_INPUT;
}

moiety_status tokenizer_add(tokenizer *t, const char *name, const void *bytes, size_t size,
                            moiety_error *err)
{
    size_t known = 0;
    while (known < COUNT_OF(file_names) && strcmp(name, file_names[known]) != 0) known++;
    if (known == COUNT_OF(file_names) || t->file_count == MAX_TOKENIZER_FILES)
        return REFUSE(err, "%.200s is not among a tokenizer's files; leave it out", name);
    char *copy = malloc(size + 1);
    if (!copy) return FAIL_MEMORY(err);
    t->files[t->file_count++] =
        (tokenizer_file){file_names[known], memcpy(copy, bytes, size), size};
    return MOIETY_OK;
}

moiety_status tokenizer_copy(tokenizer *to, const tokenizer *from, moiety_error *err)
{
    *to = (tokenizer){from->kind};
    moiety_status status = MOIETY_OK;
    for (const tokenizer_file *f = from->files; !status && f < from->files + from->file_count; f++)
        status = tokenizer_add(to, f->name, f->bytes, f->size, err);
    return status;
}

short_text tokenizer_fingerprint(const tokenizer *t)
{
    if (t->kind != TOKENIZER_OTHER)
        return t->kind == TOKENIZER_BYTES ? (short_text){"bytes"} : (short_text){"none"};
    const int deciding = t->files[0].name == file_names[0] ? 1 : t->file_count;
    uint64_t sum = 0;
    for (int i = 0; i < deciding; i++) sum = checksum_of(t->files[i].bytes, t->files[i].size, sum);
    return checksum_text(sum);
}

static moiety_status write_and_release(json_t *value, const char *folder, const char *name,
                                       moiety_error *err)
{
    const moiety_status status =
        value ? json_write_file(value, path_join(folder, name).text, err) : FAIL_MEMORY(err);
    json_decref(value);
    return status;
}

/* transformers reads only UTF-8 without a mark. What is not text goes as it is. */
moiety_status tokenizer_write(const tokenizer *t, const char *folder, moiety_error *err)
{
    if (t->kind == TOKENIZER_NONE) return MOIETY_OK;
    moiety_status status = MOIETY_OK;
    if (t->kind == TOKENIZER_BYTES)
        status = write_and_release(byte_tokenizer(), folder, file_names[0], err);
    for (int i = 0; !status && t->kind == TOKENIZER_OTHER && i < t->file_count; i++)
        status = file_write_all(path_join(folder, t->files[i].name).text, t->files[i].bytes,
                                t->files[i].size, err);

    /* Without this, transformers takes the model family's tokenizer class and its special tokens.
     */
    const char *config = "tokenizer_config.json";
    if (status || path_exists(path_join(folder, config).text) ||
        !path_exists(path_join(folder, file_names[0]).text))
        return status;
    return write_and_release(json_pack("{s:s, s:b, s:[ss]}", "tokenizer_class",
                                       "PreTrainedTokenizerFast", "clean_up_tokenization_spaces", 0,
                                       "model_input_names", "input_ids", "attention_mask"),
                             folder, config, err);
}

void tokenizer_free(tokenizer *t)
{
    for (int i = 0; i < t->file_count; i++) free(t->files[i].bytes);
    *t = (tokenizer){0};
}
