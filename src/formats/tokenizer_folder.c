/* Finds and reads the tokenizer and chat template files in a folder. */
#include "formats/tokenizer.h"

#include "base/checksum.h"
#include "base/file.h"
#include "base/folder.h"
#include "base/hub.h"
#include "base/integer.h"
#include "formats/byte_tokenizer.h"
#include "formats/encoding.h"
#include "formats/utf8.h"

#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

#define IDENTIFIER_CHARS "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_"

/* A folder has a tokenizer if it has one of these files. The checkpoint format fixes this list and
 * its order, because tokenizer_fingerprint depends on them. */
static const char *const core_files[] = {TOKENIZER_JSON,     "tokenizer.model",    TOKENIZER_CONFIG,
                                         SPECIAL_TOKENS_MAP, ADDED_TOKENS_JSON,    "vocab.json",
                                         "merges.txt",       "chat_template.jinja"};

static const char *const other_file_patterns[] = {
    "tokenizer.*.json",   "tokenizer.model*",  "*tok*.model",
    "*piece*.model",      "sp*.model",         "*.spm",
    "*.tiktoken",         "*tekken*.json",     "vocab.txt",
    "vocab.bpe",          "bpe.codes",         "*.jinja",
    "chat_template.json", "tokenization_*.py", (TEMPLATE_FOLDER "/*")};

static bool matches(const char *pattern, const char *name)
{
    return fnmatch(pattern, name, FNM_PATHNAME | FNM_PERIOD) == 0;
}

bool is_processor_file(const char *name)
{
    return strcmp(name, PROCESSOR_CONFIG) == 0 || matches("*preprocessor_config.json", name);
}

static bool matches_other_pattern(const char *name)
{
    for (size_t i = 0; i < COUNT_OF(other_file_patterns); i++) {
        if (matches(other_file_patterns[i], name)) return true;
    }
    return is_processor_file(name);
}

bool is_tokenizer_file(const char *name)
{
    const size_t size = strlen(name);
    if (size > MAX_TOKENIZER_FILE_NAME || utf8_valid_size(name, size) < size) return false;
    for (size_t i = 0; i < COUNT_OF(core_files); i++) {
        if (strcmp(name, core_files[i]) == 0) return true;
    }
    return matches_other_pattern(name) || matches("*.py", name);
}

static bool is_text_file(const char *name)
{
    return text_ends_with(name, ".json") || text_ends_with(name, ".txt") ||
           text_ends_with(name, ".jinja");
}

/* Text files are converted to UTF-8 without a byte order mark, because transformers reads nothing
 * else. Other files, and text that cannot be decoded, are kept unchanged. */
static moiety_status read_file(tokenizer *t, const char *name, const char *path, moiety_error *err)
{
    char *bytes = NULL;
    size_t size;
    byte_buffer text = {0};
    moiety_status status = file_read_all(path, LONG_JSON.bytes, &bytes, &size, err);
    const bool is_text =
        !status && is_text_file(name) && !transcode_all(&text, bytes, size, path, NULL);
    if (!status) status = buffer_status(&text, err);
    if (!status)
        status = is_text ? tokenizer_put_file(t, name, text.bytes, text.size, err)
                         : tokenizer_put_file(t, name, bytes, size, err);
    buffer_free(&text);
    free(bytes);
    return status;
}

static moiety_status read_if_present(tokenizer *t, const char *folder, const char *name,
                                     moiety_error *err)
{
    const file_path path = path_join(folder, name);
    if (tokenizer_find(t, name) || !path_exists(path.text)) return MOIETY_OK;
    if (is_tokenizer_file(name)) return read_file(t, name, path.text, err);
    return REFUSE(err,
                  "%s cannot be saved in a checkpoint; give it a UTF-8 name of at most %d bytes",
                  path.text, MAX_TOKENIZER_FILE_NAME);
}

/* Reads the files that match other_file_patterns. `subfolder` is empty or ends with a slash. */
static moiety_status read_matching(tokenizer *t, const char *folder, const char *subfolder,
                                   moiety_error *err)
{
    const file_path path = path_join(folder, subfolder);
    if (!path_is_folder(path.text)) return MOIETY_OK;
    text_list names = {0};
    moiety_status status = folder_list(path.text, &names, err);
    for (size_t i = 0; !status && i < names.count; i++) {
        char name[2 * NAME_MAX];
        snprintf(name, sizeof name, "%s%s", subfolder, names.items[i]);
        if (matches_other_pattern(name) && !path_is_folder(path_join(folder, name).text))
            status = read_if_present(t, folder, name, err);
    }
    text_list_clear(&names);
    return status;
}

/* ---- Tokenizer code, which is copied and never run ---- */

/* Reads the Python file of the module whose name is at the start of the string `module`. */
static moiety_status read_module(tokenizer *t, const char *folder, const char *module,
                                 moiety_error *err)
{
    const size_t length = strspn(module, IDENTIFIER_CHARS "-");
    if (length == 0 || length > NAME_MAX) return MOIETY_OK;
    char name[2 * NAME_MAX];
    snprintf(name, sizeof name, "%.*s.py", (int)length, module);
    return read_if_present(t, folder, name, err);
}

/* The file list grows during the loop, so indirect imports are found too. */
static moiety_status read_imported_modules(tokenizer *t, const char *folder, moiety_error *err)
{
    static const char *const imports[] = {"from .", "from . import "};
    moiety_status status = MOIETY_OK;
    for (int i = 0; i < t->file_count; i++) {
        for (size_t k = 0; k < COUNT_OF(imports) && text_ends_with(t->files[i].name, ".py"); k++) {
            for (const char *at = t->files[i].bytes; !status && (at = strstr(at, imports[k])); at++)
                status = read_module(t, folder, at + strlen(imports[k]), err);
        }
    }
    return status;
}

/* Reads the modules that auto_map refers to, in the form "module.Class". An invalid
 * tokenizer_config.json is ignored here, and is reported only when text is tokenized. */
static moiety_status read_remote_code(tokenizer *t, const char *folder, moiety_error *err)
{
    const tokenizer_file *file = tokenizer_find(t, TOKENIZER_CONFIG);
    json_object *config = NULL;
    if (file && strstr(file->bytes, "auto_map") &&
        tokenizer_parse(&config, file, file->name, NULL) == MOIETY_NO_MEMORY)
        return FAIL_MEMORY(err);
    const json_object *map = json_object_object_get(config, "auto_map"),
                      *references = json_object_is_type(map, json_type_object)
                                        ? json_object_object_get(map, "AutoTokenizer")
                                        : map;
    moiety_status status = MOIETY_OK;
    for (size_t i = 0; !status && i < json_item_count(references); i++) {
        const char *reference = json_as_string(json_item(references, i));
        if (reference) status = read_module(t, folder, reference, err);
    }
    json_object_put(config);
    return status ? status : read_imported_modules(t, folder, err);
}

/* ---- Reading a tokenizer ---- */

static moiety_status read_context(tokenizer *t, const char *folder, moiety_error *err)
{
    const file_path path = path_join(folder, "config.json");
    if (!path_exists(path.text)) return MOIETY_OK;
    json_object *config;
    const moiety_status status = json_read_object(&config, path.text, SHORT_JSON, err);
    t->context = tokenizer_context_of(config);
    json_object_put(config);
    return status;
}

static moiety_status read_folder(tokenizer *t, const char *folder, moiety_error *err)
{
    moiety_status status = MOIETY_OK;
    for (size_t i = 0; !status && i < COUNT_OF(core_files); i++)
        status = read_if_present(t, folder, core_files[i], err);
    if (t->file_count) t->kind = TOKENIZER_FROM_FILES;
    if (!status) status = read_matching(t, folder, "", err);
    if (!status) status = read_matching(t, folder, TEMPLATE_FOLDER "/", err);
    return status ? status : read_remote_code(t, folder, err);
}

static moiety_status detect_kind(tokenizer *t, const char *path, moiety_error *err)
{
    const tokenizer_file *file = tokenizer_find(t, TOKENIZER_JSON);
    if (!file) return MOIETY_OK;
    json_object *json;
    moiety_status status = tokenizer_parse(&json, file, path, err);
    t->kind = is_byte_tokenizer(json) ? TOKENIZER_BYTES : TOKENIZER_FROM_FILES;
    if (!status && !json_object_object_get(json_object_object_get(json, "model"), "vocab"))
        status = REFUSE(err, "%s has no model.vocab; give a tokenizer.json", path);
    json_object_put(json);
    return status;
}

moiety_status tokenizer_read(tokenizer *t, const char *path, moiety_error *err)
{
    *t = (tokenizer){0};
    if (path_is_folder(path)) {
        moiety_status status = read_folder(t, path, err);
        if (!status && t->file_count) status = read_context(t, path, err);
        return status ? status : detect_kind(t, path_join(path, TOKENIZER_JSON).text, err);
    }
    moiety_status status = read_file(t, TOKENIZER_JSON, path, err);
    if (!status && strcasecmp(path_name(path), TOKENIZER_JSON) == 0)
        status = read_folder(t, path_parent(path).text, err);
    /* Without a tokenizer_config.json, a config.json in the same folder may describe a new model or
     * be unrelated to the tokenizer, so it is ignored. */
    if (!status && tokenizer_find(t, TOKENIZER_CONFIG))
        status = read_context(t, path_parent(path).text, err);
    return status ? status : detect_kind(t, path, err);
}

moiety_status tokenizer_read_named(tokenizer *t, const char *name, moiety_error *err)
{
    *t = (tokenizer){strcmp(name, "bytes") == 0 ? TOKENIZER_BYTES : TOKENIZER_NONE};
    t->is_named_bytes = t->kind == TOKENIZER_BYTES;
    if (t->kind == TOKENIZER_BYTES) return MOIETY_OK;
    const file_path path = hub_resolve(name);
    const moiety_status status =
        path_exists(path.text) ? tokenizer_read(t, path.text, err) : MOIETY_OK;
    t->context.forces_generic_class = strcasecmp(name, "allenai/dolma2-tokenizer") == 0;
    if (status || t->kind != TOKENIZER_NONE) return status;
    error_set(err,
              "there is no tokenizer at %.1000s; use bytes, or the path of a tokenizer.json or its "
              "folder",
              path.text);
    hub_append_fix(path.text, err);
    return MOIETY_BAD_INPUT;
}

short_text tokenizer_fingerprint(const tokenizer *t)
{
    if (t->kind != TOKENIZER_FROM_FILES)
        return t->kind == TOKENIZER_BYTES ? (short_text){"bytes"} : (short_text){"none"};
    const size_t hashed_count = tokenizer_find(t, TOKENIZER_JSON) ? 1 : COUNT_OF(core_files);
    uint64_t sum = 0;
    for (size_t i = 0; i < hashed_count; i++) {
        const tokenizer_file *file = tokenizer_find(t, core_files[i]);
        if (file) sum = checksum_of(file->bytes, file->size, sum);
    }
    return checksum_text(sum);
}
