/* Making, listing, syncing and removing folders, and expanding globs. */
#include "base/folder.h"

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

moiety_status glob_expand(const char *pattern, text_list *paths, moiety_error *err)
{
    if (path_exists(pattern) || !strpbrk(pattern, "*?["))
        return text_list_add(paths, err, "%s", pattern);
    glob_t found;
    const int outcome = glob(pattern, GLOB_NOSORT, NULL, &found);
    if (outcome == GLOB_NOSPACE) return FAIL_MEMORY(err);
    if (outcome != 0)
        return REFUSE(
            err,
            "no file matches %.1000s; check the pattern (relative paths start at the working "
            "directory)",
            pattern);
    const size_t first = paths->count;
    moiety_status status = MOIETY_OK;
    for (size_t i = 0; !status && i < found.gl_pathc; i++)
        status = text_list_add(paths, err, "%s", found.gl_pathv[i]);
    globfree(&found);
    text_list_sort(paths, first);
    return status;
}
