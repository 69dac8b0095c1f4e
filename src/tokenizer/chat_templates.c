/* Reads and writes chat templates in the places where transformers keeps them. */
#include "tokenizer/chat_templates.h"

#include "base/file.h"
#include "base/hub.h"
#include "base/integer.h"
#include "formats/encoding.h"

#include <stdio.h>
#include <stdlib.h>

#define KEY "chat_template"
#define JINJA ".jinja"
#define DEFAULT_FILE KEY JINJA
#define PROCESSOR_FILE KEY ".json"

enum { MAX_TEMPLATE_BYTES = 16 << 20 };

static bool is_named_template(const char *file_name)
{
    return strncmp(file_name, TEMPLATE_FOLDER "/", sizeof TEMPLATE_FOLDER) == 0 &&
           text_ends_with(file_name, JINJA);
}

static moiety_status add_jinja(json_object *templates, const char *name, text_span stored,
                               const char *place, moiety_error *err)
{
    byte_buffer text = {0};
    const moiety_status status = transcode_all(&text, stored.bytes, stored.size, place, err);
    if (!status)
        json_object_object_add(templates, name,
                               json_lossy_span((text_span){text.bytes, text.size}));
    buffer_free(&text);
    return status;
}

/* The key holds one template, a list of {name, template} objects, or an object of templates. */
static moiety_status add_from_json(json_object *templates, const tokenizer_file *file,
                                   const char *place, moiety_error *err)
{
    if (!file || json_key_count(templates)) return MOIETY_OK;
    json_object *config;
    const moiety_status status = tokenizer_parse(&config, file, place, err);
    const json_object *value = json_object_object_get(config, KEY);
    if (json_as_string(value)) json_object_object_add(templates, "default", json_copy(value));
    json_merge(templates, value);
    for (size_t i = 0; i < json_item_count(value); i++) {
        const char *name = json_as_string(json_object_object_get(json_item(value, i), "name"));
        const json_object *source = json_object_object_get(json_item(value, i), "template");
        if (name && json_as_string(source))
            json_object_object_add(templates, name, json_copy(source));
    }
    json_object_put(config);
    return status;
}

moiety_status chat_templates_of(json_object **templates, const tokenizer *t, moiety_error *err)
{
    if (!(*templates = json_object_new_object())) return FAIL_MEMORY(err);
    moiety_status status = MOIETY_OK;
    for (const tokenizer_file *f = t->files; !status && f && f < t->files + t->file_count; f++) {
        char name[sizeof f->name] = "default";
        if (is_named_template(f->name))
            snprintf(name, sizeof name, "%.*s", (int)(strlen(path_name(f->name)) - strlen(JINJA)),
                     path_name(f->name));
        else if (strcmp(f->name, DEFAULT_FILE) != 0)
            continue;
        status = add_jinja(*templates, name, (text_span){f->bytes, f->size}, f->name, err);
    }
    static const char *const configs[] = {TOKENIZER_CONFIG, PROCESSOR_FILE, PROCESSOR_CONFIG};
    for (size_t i = 0; !status && i < COUNT_OF(configs); i++)
        status = add_from_json(*templates, tokenizer_find(t, configs[i]), configs[i], err);
    return status;
}

static moiety_status read_file(json_object **templates, const char *path, moiety_error *err)
{
    if (!(*templates = json_object_new_object())) return FAIL_MEMORY(err);
    tokenizer_file file = {0};
    moiety_status status = file_read_all(path, MAX_TEMPLATE_BYTES, &file.bytes, &file.size, err);
    if (!status)
        status =
            text_ends_with(path, ".json")
                ? add_from_json(*templates, &file, path, err)
                : add_jinja(*templates, "default", (text_span){file.bytes, file.size}, path, err);
    free(file.bytes);
    return status;
}

moiety_status chat_templates_read(json_object **templates, const char *name, moiety_error *err)
{
    *templates = NULL;
    if (!path_exists(name) && (strstr(name, "{{") || strstr(name, "{%")))
        return REFUSE(err, "this is a template's text; save it in a .jinja file, and name that");
    const file_path path = hub_resolve(name);
    moiety_status status;
    if (path_is_folder(path.text)) {
        tokenizer t;
        status = tokenizer_read(&t, path.text, err);
        if (!status) status = chat_templates_of(templates, &t, err);
        tokenizer_free(&t);
    } else {
        status = read_file(templates, path.text, err);
    }
    if (status || json_key_count(*templates)) return status;
    return REFUSE(err, "%s has no chat template; name a .jinja file, or a chat model's folder",
                  name);
}

static moiety_status remove_from_config(tokenizer *t, const char *name, moiety_error *err)
{
    const tokenizer_file *file = tokenizer_find(t, name);
    if (!file) return MOIETY_OK;
    json_object *config;
    moiety_status status = tokenizer_parse(&config, file, name, err);
    if (!status && json_remove(config, KEY)) status = tokenizer_put_json(t, name, config, err);
    json_object_put(config);
    return status;
}

moiety_status chat_templates_store(tokenizer *t, const json_object *templates, moiety_error *err)
{
    for (int i = t->file_count - 1; i >= 0; i--) {
        if (is_named_template(t->files[i].name)) tokenizer_remove_file(t, t->files[i].name);
    }
    tokenizer_remove_file(t, DEFAULT_FILE);
    tokenizer_remove_file(t, PROCESSOR_FILE);
    moiety_status status = remove_from_config(t, TOKENIZER_CONFIG, err);
    if (!status) status = remove_from_config(t, PROCESSOR_CONFIG, err);
    const char *name;
    const json_object *source;
    JSON_FOREACH (templates, name, source) {
        char file[MAX_TOKENIZER_FILE_NAME + 1] = DEFAULT_FILE;
        if (strcmp(name, "default") != 0)
            snprintf(file, sizeof file, TEMPLATE_FOLDER "/%s" JINJA, name);
        if (!status && (strchr(name, '/') || !is_tokenizer_file(file)))
            status = REFUSE(err, "a template is named \"%.80s\"; use a plain word", name);
        const text_span text = json_span(source);
        if (!status && text.bytes) status = tokenizer_put_file(t, file, text.bytes, text.size, err);
    }
    return status;
}
