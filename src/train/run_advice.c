/* What to tell a user who has given a key that a run file does not have. */
#include "base/integer.h"
#include "config/foreign_keys.h"
#include "train/run_keys.h"

#include <stdio.h>
#include <string.h>

/* Every key in turn, with those that hold the model's own keys. NULL past the last. */
static const char *key_name_at(size_t index)
{
    static const char *const nested[] = {"model.config", "model.stack"};
    if (index < COUNT_OF(nested)) return nested[index];
    const run_key *key = run_key_at(index - COUNT_OF(nested));
    return key ? key->name : NULL;
}

static const char *after_section(const char *name)
{
    return strchr(name, '.') ? strchr(name, '.') + 1 : name;
}

/* The section that the first part of `name` is, or is near to; or NULL. */
static const char *nearest_section(const char *name)
{
    static const char *const sections[] = {"model",  "data",     "train", "optimizer",
                                           "router", "parallel", "output"};
    char first[64];
    snprintf(first, sizeof first, "%.*s", (int)strcspn(name, "."), name);
    nearest_word nearest = {.typed = first};
    for (size_t i = 0; i < COUNT_OF(sections); i++) nearest_offer(&nearest, sections[i]);
    return nearest.best;
}

/* The key of `section`, or with NULL of any, whose own part is nearest to `word`; or NULL. Sections
 * are left out of the comparison, or any two short keys of one section would be near. */
static const char *nearest_key(const char *word, const char *section)
{
    nearest_word nearest = {.typed = word};
    const char *best = NULL, *name;
    for (size_t i = 0; (name = key_name_at(i)); i++) {
        if (section && strncmp(name, section, strlen(section)) != 0) continue;
        nearest_offer(&nearest, after_section(name));
        if (nearest.best == after_section(name)) best = name;
    }
    return best;
}

/* A section, a key near `name` in its section, or the very key in another section; or NULL. */
static const char *likely_meant(const char *name)
{
    const char *section = nearest_section(name);
    if (!strchr(name, '.')) return section ? section : nearest_key(name, NULL);
    const char *meant = section ? nearest_key(after_section(name), section) : NULL;
    if (meant) return meant;
    const char *word = strrchr(name, '.') + 1;
    meant = strcmp(word, "name") == 0 ? NULL : nearest_key(word, NULL); /* anything has a name */
    return meant && strcmp(after_section(meant), word) == 0 ? meant : NULL;
}

static bool advise(const char *name, moiety_error *err)
{
    if (foreign_key_advise(name, err)) return true;
    const char *meant = likely_meant(name);
    if (meant) error_append(err, "did you mean %s?", meant);
    return meant != NULL;
}

bool moiety_run_suggest_key(const char *name, moiety_error *advice)
{
    error_set(advice, "%s", "");
    return advise(name, advice);
}

moiety_status run_refuse_unknown(const char *name, moiety_error *err)
{
    error_set(err, "unknown key %s; ", name);
    if (!advise(name + strspn(name, "-"), err))
        error_append(err, "docs/run-file.md lists the keys");
    return MOIETY_BAD_INPUT;
}
