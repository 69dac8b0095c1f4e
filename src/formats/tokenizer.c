/* Parses, replaces, copies and writes the files of a tokenizer that is held in memory. */
#include "formats/tokenizer.h"

#include "base/buffer.h"
#include "base/file.h"
#include "base/folder.h"
#include "base/integer.h"
#include "formats/json.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

moiety_status tokenizer_parse(json_object **out, const tokenizer_file *file, const char *place,
                              moiety_error *err)
{
    json_limits limits = LONG_JSON;
    limits.allows_nul = true;
    return json_parse_object(out, file->bytes, file->size, place, limits, err);
}

const tokenizer_file *tokenizer_find(const tokenizer *t, const char *name)
{
    for (int i = 0; i < t->file_count; i++) {
        if (strcmp(t->files[i].name, name) == 0) return &t->files[i];
    }
    return NULL;
}

moiety_status tokenizer_put_file(tokenizer *t, const char *name, const void *bytes, size_t size,
                                 moiety_error *err)
{
    tokenizer_file *grown = realloc(t->files, (size_t)(t->file_count + 1) * sizeof *grown);
    if (!grown) return FAIL_MEMORY(err);
    t->files = grown;
    char *copy = calloc(size + 1, 1);
    if (!copy) return FAIL_MEMORY(err);
    tokenizer_file *file = (tokenizer_file *)tokenizer_find(t, name);
    if (file)
        free(file->bytes);
    else
        file = &t->files[t->file_count++];
    *file = (tokenizer_file){.bytes = memcpy(copy, bytes, size), .size = size};
    snprintf(file->name, sizeof file->name, "%s", name);
    return MOIETY_OK;
}

/* Keys keep their order, because it decides the ids of special tokens that the vocabulary lacks. */
moiety_status tokenizer_put_json(tokenizer *t, const char *name, const json_object *value,
                                 moiety_error *err)
{
    char *text = json_format(value, (json_style){.indented = true});
    if (!text) return FAIL_MEMORY(err);
    byte_buffer out = {0};
    const char *at = text;
    for (const char *nul; (nul = strstr(at, JSON_KEY_NUL)); at = nul + strlen(JSON_KEY_NUL)) {
        buffer_add(&out, at, (size_t)(nul - at));
        buffer_add(&out, "\\u0000", 6);
    }
    buffer_add(&out, at, strlen(at));
    buffer_add(&out, "\n", 1);
    free(text);
    const moiety_status status =
        out.failed ? FAIL_MEMORY(err) : tokenizer_put_file(t, name, out.bytes, out.size, err);
    buffer_free(&out);
    return status;
}

void tokenizer_remove_file(tokenizer *t, const char *name)
{
    tokenizer_file *file = (tokenizer_file *)tokenizer_find(t, name);
    if (!file) return;
    free(file->bytes);
    memmove(file, file + 1, (size_t)(t->files + --t->file_count - file) * sizeof *file);
}

moiety_status tokenizer_copy(tokenizer *to, const tokenizer *from, moiety_error *err)
{
    *to = (tokenizer){.kind = from->kind, .context = from->context};
    moiety_status status = MOIETY_OK;
    for (int i = 0; !status && i < from->file_count; i++) {
        const tokenizer_file *file = &from->files[i];
        status = tokenizer_put_file(to, file->name, file->bytes, file->size, err);
    }
    return status;
}

moiety_status tokenizer_copy_processor(tokenizer *to, const tokenizer *from, moiety_error *err)
{
    moiety_status status = MOIETY_OK;
    for (int i = 0; !status && i < from->file_count; i++) {
        const tokenizer_file *file = &from->files[i];
        if (is_processor_file(file->name))
            status = tokenizer_put_file(to, file->name, file->bytes, file->size, err);
    }
    return status;
}

tokenizer_context tokenizer_context_of(const json_object *config)
{
    static const char *const mistral_types[] = {"mistral", "mistral3", "ministral", "pixtral",
                                                "voxtral"};
    const char *type = json_as_string(json_object_object_get(config, "model_type")),
               *class = json_as_string(json_object_object_get(config, "tokenizer_class")),
               *version = json_as_string(json_object_object_get(config, "transformers_version"));
    tokenizer_context context = {.is_old_mistral = !type};
    snprintf(context.model_type, sizeof context.model_type, "%s", type ? type : "");
    snprintf(context.tokenizer_class, sizeof context.tokenizer_class, "%s", class ? class : "");
    for (size_t i = 0; i < COUNT_OF(mistral_types); i++)
        context.is_old_mistral |= strcmp(context.model_type, mistral_types[i]) == 0;
    /* Pre-releases such as 5.0.0rc1 and 5.0.0.dev0 count as older than 5.0.0. */
    context.is_old_mistral &= !version || strtol(version, NULL, 10) < 5 ||
                              (strncmp(version, "5.0.0", 5) == 0 && version[5]);
    return context;
}

moiety_status tokenizer_write(const tokenizer *t, const char *folder, moiety_error *err)
{
    moiety_status status = MOIETY_OK;
    for (int i = 0; !status && i < t->file_count; i++) {
        const file_path path = path_join(folder, t->files[i].name);
        status = folder_make(path_parent(path.text).text, err);
        if (!status) status = file_write_all(path.text, t->files[i].bytes, t->files[i].size, err);
    }
    return status;
}

void tokenizer_free(tokenizer *t)
{
    for (int i = 0; i < t->file_count; i++) free(t->files[i].bytes);
    free(t->files);
    *t = (tokenizer){0};
}
