/* Looking up models in the Hugging Face cache, where models--OWNER--NAME/refs/main names a folder
 * in snapshots/. */
#include "base/hub.h"

#include "base/integer.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MODELS "models--"
#define LETTERS "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789"

enum { LONGEST_PART = 96 };

static bool is_part(const char *text, size_t length)
{
    return length > 0 && length <= LONGEST_PART && strspn(text, LETTERS "_-.") == length &&
           text[0] != '.' && text[0] != '-';
}

static bool is_hub_name(const char *path)
{
    const char *name = path_name(path);
    return is_part(name, strlen(name)) &&
           (name == path || is_part(path, (size_t)(name - path) - 1));
}

static file_path cache_folder(void)
{
    static const char *const variables[][2] = {{"HF_HUB_CACHE", ""},
                                               {"HUGGINGFACE_HUB_CACHE", ""},
                                               {"HF_HOME", "hub"},
                                               {"XDG_CACHE_HOME", "huggingface/hub"}};
    const char *home = getenv("HOME");
    if (!home) home = ".";
    for (size_t i = 0; i < COUNT_OF(variables); i++) {
        const char *value = getenv(variables[i][0]);
        if (!value || !*value) continue;
        const bool in_home = strncmp(value, "~/", 2) == 0;
        return path_trimmed(
            path_join(in_home ? path_join(home, value + 2).text : value, variables[i][1]).text);
    }
    return path_join(home, ".cache/huggingface/hub");
}

static file_path read_ref(const char *repository, const char *ref)
{
    file_path revision = {{0}};
    char *text = NULL;
    size_t size;
    if (!file_read_all(path_join(path_join(repository, "refs").text, ref).text, LONGEST_PART, &text,
                       &size, NULL))
        memcpy(revision.text, text, strspn(text, LETTERS));
    free(text);
    return revision;
}

file_path hub_main_revision(const char *repository)
{
    return read_ref(repository, "main");
}

file_path hub_resolve_at(const char *path, const char *ref)
{
    file_path found;
    snprintf(found.text, sizeof found.text, "%s", path);
    if (path_exists(path) || !is_hub_name(path)) return found;

    const char *name = path_name(path);
    char entry[3 * LONGEST_PART];
    snprintf(entry, sizeof entry, MODELS "%.*s%s%.*s", name == path ? 0 : (int)(name - path) - 1,
             path, name == path ? "" : "--", LONGEST_PART, name);
    const file_path model = path_join(cache_folder().text, entry);
    file_path revision = read_ref(model.text, ref);
    if (!*revision.text && is_part(ref, strlen(ref))) memcpy(revision.text, ref, strlen(ref));
    const file_path snapshot = path_join(path_join(model.text, "snapshots").text, revision.text);
    return *revision.text && path_is_folder(snapshot.text) ? snapshot : found;
}

file_path hub_resolve(const char *path)
{
    return hub_resolve_at(path, "main");
}

void hub_append_fix(const char *path, moiety_error *err)
{
    const char *entry = strstr(path, "/" MODELS);
    if (entry) {
        const char *first = entry + sizeof MODELS, *end = first + strcspn(first, "/");
        const char *dashes = strstr(first, "--"),
                   *separator = dashes && dashes < end ? dashes : NULL;
        error_append(err, "; to complete the cached model, run `hf download %.*s%s%.*s`",
                     (int)((separator ? separator : end) - first), first, separator ? "/" : "",
                     separator ? (int)(end - separator) - 2 : 0, separator ? separator + 2 : "");
    } else if (is_hub_name(path)) {
        error_append(err,
                     "; if that is a model on the hub, it is not in %s yet: run `hf download %s`",
                     cache_folder().text, path);
    }
}
