/* Making, listing, syncing and removing folders, and expanding globs. */
#include "base/folder.h"

#include "base/buffer.h"
#include "base/file.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <glob.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static moiety_status make_one(const char *path, moiety_error *err)
{
    if (path_is_folder(path)) return MOIETY_OK;
    if (mkdir(path, 0777) == 0) return folder_sync(path_join(path, "..").text, err);
    const int cause = errno;
    if (path_is_folder(path)) return MOIETY_OK; /* Another process created it first. */
    errno = cause;
    return FAIL_IO(err, "make the folder", path);
}

moiety_status folder_make(const char *path, moiety_error *err)
{
    file_path partial = path_join(path, "");
    moiety_status status = MOIETY_OK;
    for (char *slash = partial.text; !status && (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = '\0';
        status = make_one(partial.text, err);
    }
    return status;
}

moiety_status folder_list(const char *path, text_list *names, moiety_error *err)
{
    DIR *folder = opendir(path);
    if (!folder) return FAIL_IO(err, "list", path);
    const size_t first = names->count;
    moiety_status status = MOIETY_OK;
    while (!status) {
        errno = 0;
        const struct dirent *entry = readdir(folder);
        if (!entry && errno) status = FAIL_IO(err, "list", path);
        if (!entry) break;
        if (strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0)
            status = text_list_add(names, err, "%s", entry->d_name);
    }
    closedir(folder);
    text_list_sort(names, first);
    return status;
}

static bool is_real_folder(const char *path)
{
    return path_is_folder(path) && !path_is_link(path);
}

/* The paths are on the heap, because folders can be nested two thousand deep. */
static moiety_status walk(const char *path, size_t root_length, text_list *files, moiety_error *err)
{
    text_list names = {0};
    moiety_status status = folder_list(path, &names, err);
    for (size_t i = 0; !status && i < names.count; i++) {
        char *inner =
            text_format("%s%s%s", path, text_ends_with(path, "/") ? "" : "/", names.items[i]);
        status = !inner                  ? FAIL_MEMORY(err)
                 : is_real_folder(inner) ? walk(inner, root_length, files, err)
                                         : text_list_add(files, err, "%s", inner + root_length);
        free(inner);
    }
    text_list_clear(&names);
    return status;
}

moiety_status folder_walk(const char *path, text_list *files, moiety_error *err)
{
    return walk(path, strlen(path_join(path, "").text), files, err);
}

/* Only root can read lost+found, which lies at the top of many volumes. */
static void drop_hidden(text_list *names)
{
    size_t kept = 0;
    for (size_t i = 0; i < names->count; i++) {
        if (names->items[i][0] == '.' || strcmp(names->items[i], "lost+found") == 0)
            free(names->items[i]);
        else
            names->items[kept++] = names->items[i];
    }
    names->count = kept;
}

typedef struct entered_folder {
    dev_t device;
    ino_t inode;
    const struct entered_folder *parent;
} entered_folder;

static moiety_status visit_below(const char *path, const entered_folder *parent,
                                 folder_visitor *visit, void *user, moiety_error *err)
{
    struct stat info;
    if (stat(path, &info) != 0 || !S_ISDIR(info.st_mode)) return MOIETY_OK;
    for (const entered_folder *f = parent; f; f = f->parent) {
        if (f->device == info.st_dev && f->inode == info.st_ino) return MOIETY_OK;
    }
    const entered_folder entered = {info.st_dev, info.st_ino, parent};
    text_list names = {0};
    bool descends = true;
    moiety_status status = folder_list(path, &names, err);
    drop_hidden(&names);
    if (!status) status = visit(user, path, &names, &descends, err);
    for (size_t i = 0; !status && descends && i < names.count; i++) {
        char *inner =
            text_format("%s%s%s", path, text_ends_with(path, "/") ? "" : "/", names.items[i]);
        status = inner ? visit_below(inner, &entered, visit, user, err) : FAIL_MEMORY(err);
        free(inner);
    }
    text_list_clear(&names);
    return status;
}

moiety_status folder_visit(const char *path, folder_visitor *visit, void *user, moiety_error *err)
{
    return visit_below(path, NULL, visit, user, err);
}

moiety_status folder_sync(const char *path, moiety_error *err)
{
    const int descriptor = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (descriptor < 0) return FAIL_IO(err, "open", path);
    /* EINVAL means that the file system cannot sync folders. */
    const moiety_status status =
        fsync(descriptor) == 0 || errno == EINVAL ? MOIETY_OK : FAIL_IO(err, "sync", path);
    close(descriptor);
    return status;
}

moiety_status folder_sync_tree(const char *path, moiety_error *err)
{
    text_list names = {0};
    moiety_status status = folder_list(path, &names, err);
    for (size_t i = 0; !status && i < names.count; i++) {
        const file_path inner = path_join(path, names.items[i]);
        if (is_real_folder(inner.text)) status = folder_sync_tree(inner.text, err);
    }
    text_list_clear(&names);
    return status ? status : folder_sync(path, err);
}

static int remove_entry(const char *path, const struct stat *info, int kind, struct FTW *where)
{
    (void)info, (void)kind, (void)where;
    return remove(path);
}

moiety_status folder_remove(const char *path, moiety_error *err)
{
    enum { OPEN_FOLDERS = 8 };
    if (!path_exists(path) || nftw(path, remove_entry, OPEN_FOLDERS, FTW_DEPTH | FTW_PHYS) == 0)
        return MOIETY_OK;
    return FAIL_IO(err, "remove", path);
}

/* Returns the pattern's first component that is two stars, or NULL. */
static const char *find_globstar(const char *pattern)
{
    for (const char *at = pattern; (at = strstr(at, "**")); at++) {
        if ((at == pattern || at[-1] == '/') && (at[2] == '/' || at[2] == '\0')) return at;
    }
    return NULL;
}

static moiety_status add_matches(const char *pattern, text_list *paths, moiety_error *err);

typedef struct {
    const char *rest; /* what follows the two stars */
    size_t skipped;   /* the length of a leading "./" that the pattern does not have */
    text_list *paths;
} globstar_search;

static moiety_status match_in_folder(void *user, const char *folder, const text_list *names,
                                     bool *descends, moiety_error *err)
{
    (void)names, (void)descends;
    const globstar_search *s = user;
    byte_buffer pattern = {0};
    for (const char *at = folder + s->skipped; *at; at++)
        buffer_format(&pattern, "%s%c", strchr("*?[\\", *at) ? "\\" : "", *at);
    buffer_format(&pattern, "%s%s", text_ends_with(folder, "/") ? "" : "/",
                  *s->rest ? s->rest + strspn(s->rest, "/") : "*");
    moiety_status status = buffer_status(&pattern, err);
    if (!status) status = add_matches(pattern.bytes, s->paths, err);
    buffer_free(&pattern);
    return status;
}

static moiety_status add_globstar_matches(const char *pattern, const char *stars, text_list *paths,
                                          moiety_error *err)
{
    globstar_search s = {.rest = stars + 2, .skipped = stars == pattern ? 2 : 0, .paths = paths};
    if (stars == pattern) return folder_visit("./", match_in_folder, &s, err);
    text_list tops = {0};
    char *prefix = strndup(pattern, (size_t)(stars - pattern));
    moiety_status status = prefix ? add_matches(prefix, &tops, err) : FAIL_MEMORY(err);
    for (size_t i = 0; !status && i < tops.count; i++) {
        if (!path_is_folder(tops.items[i])) continue;
        if (!*s.rest) status = text_list_add(paths, err, "%s", tops.items[i]);
        if (!status) status = folder_visit(tops.items[i], match_in_folder, &s, err);
    }
    text_list_clear(&tops);
    free(prefix);
    return status;
}

static moiety_status add_matches(const char *pattern, text_list *paths, moiety_error *err)
{
    const char *stars = find_globstar(pattern);
    if (stars) return add_globstar_matches(pattern, stars, paths, err);
    glob_t found;
    const int outcome = glob(pattern, GLOB_NOSORT, NULL, &found);
    if (outcome != 0) return outcome == GLOB_NOSPACE ? FAIL_MEMORY(err) : MOIETY_OK;
    moiety_status status = MOIETY_OK;
    for (size_t i = 0; !status && i < found.gl_pathc; i++)
        status = text_list_add(paths, err, "%s", found.gl_pathv[i]);
    globfree(&found);
    return status;
}

moiety_status glob_expand(const char *pattern, text_list *paths, moiety_error *err)
{
    if (path_exists(pattern) || !strpbrk(pattern, "*?["))
        return text_list_add(paths, err, "%s", pattern);
    text_list found = {0};
    moiety_status status = add_matches(pattern, &found, err);
    if (!status && found.count == 0)
        status = REFUSE(err,
                        "no file matches %.1000s; check the pattern (relative paths start at the "
                        "working directory)",
                        pattern);
    text_list_sort(&found, 0);
    /* A pattern that has two stars twice can reach a path in several ways. */
    for (size_t i = 0; !status && i < found.count; i++) {
        if (i == 0 || strcmp(found.items[i], found.items[i - 1]) != 0)
            status = text_list_add(paths, err, "%s", found.items[i]);
    }
    text_list_clear(&found);
    return status;
}
