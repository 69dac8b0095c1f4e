/* Joining, splitting and examining paths. */
#include "base/path.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

file_path path_join(const char *folder, const char *name)
{
    const size_t length = strlen(folder);
    const char *slash = length && folder[length - 1] == '/' ? "" : "/";
    file_path path;
    snprintf(path.text, sizeof path.text, "%s%s%s", folder, slash, name);
    return path;
}

bool path_exists(const char *path)
{
    struct stat info;
    return lstat(path, &info) == 0;
}

bool path_is_folder(const char *path)
{
    struct stat info;
    return stat(path, &info) == 0 && S_ISDIR(info.st_mode);
}

bool path_is_link(const char *path)
{
    struct stat info;
    return lstat(path, &info) == 0 && S_ISLNK(info.st_mode);
}

bool path_is_missing(const char *path)
{
    struct stat info;
    return stat(path, &info) != 0 && (errno == ENOENT || errno == ENOTDIR);
}

bool path_is_open_as(const char *path, int descriptor)
{
    struct stat named, open;
    return stat(path, &named) == 0 && fstat(descriptor, &open) == 0 &&
           named.st_dev == open.st_dev && named.st_ino == open.st_ino;
}

const char *path_name(const char *path)
{
    return strrchr(path, '/') ? strrchr(path, '/') + 1 : path;
}

file_path path_trimmed(const char *path)
{
    int length = (int)strlen(path);
    while (length > 1 && path[length - 1] == '/') length--;
    file_path trimmed;
    snprintf(trimmed.text, sizeof trimmed.text, "%.*s", length, path);
    return trimmed;
}

file_path path_parent(const char *path)
{
    file_path parent = path_trimmed(path);
    char *slash = strrchr(parent.text, '/');
    if (!slash) return (file_path){"."};
    slash[slash == parent.text] = '\0';
    return parent;
}

file_path path_unused(const char *path)
{
    file_path unused;
    snprintf(unused.text, sizeof unused.text, "%s", path);
    for (int number = 1; path_exists(unused.text); number++)
        snprintf(unused.text, sizeof unused.text, "%s.%d", path, number);
    return unused;
}

moiety_status path_move(const char *from, const char *to, moiety_error *err)
{
    return rename(from, to) == 0 ? MOIETY_OK : FAIL_IO(err, "rename", from);
}
