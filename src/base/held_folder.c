/* A folder that is reached through its file descriptor, as /proc/self/fd/N. */
#include "base/held_folder.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

/* The dot distinguishes these paths from the /proc/self/fd/N of a shell's process substitution. */
#define DESCRIPTORS "/proc/self/./fd/"

moiety_status held_folder_init(held_folder *f, const char *name, moiety_error *err)
{
    *f = (held_folder){.name = strdup(name)};
    return f->name ? MOIETY_OK : FAIL_MEMORY(err);
}

void held_folder_close(held_folder *f)
{
    if (f->is_held) close(f->descriptor);
    free(f->name);
    *f = (held_folder){0};
}

moiety_status held_folder_hold(held_folder *f, moiety_error *err)
{
    if (f->is_held) return MOIETY_OK;
    f->descriptor = open(f->name, O_PATH | O_DIRECTORY | O_CLOEXEC);
    if (f->descriptor < 0) return FAIL_IO(err, "open", f->name);
    f->is_held = true;
    snprintf(f->descriptor_path, sizeof f->descriptor_path, DESCRIPTORS "%d", f->descriptor);
    if (path_is_folder(f->descriptor_path)) return MOIETY_OK;
    return REFUSE(err, "%s cannot be reached through /proc; mount /proc", f->name);
}

bool held_folder_is_deleted(const held_folder *f)
{
    struct stat info;
    if (!f->is_held) return false;
    return fstat(f->descriptor, &info) == 0 ? info.st_nlink == 0 : errno == ESTALE;
}

file_path held_folder_display_path(const held_folder *f)
{
    file_path moved = {""};
    if (!f->is_held || path_is_open_as(f->name, f->descriptor) || held_folder_is_deleted(f) ||
        readlink(f->descriptor_path, moved.text, PATH_MAX) < 0)
        return path_trimmed(f->name);
    return moved;
}

void held_folder_rewrite_message(const held_folder *f, moiety_error *message)
{
    if (!message || !f->name || !strstr(message->message, DESCRIPTORS)) return;
    const moiety_error old = *message;
    const file_path place = held_folder_display_path(f);
    const char *rest = old.message;
    message->message[0] = '\0';
    for (const char *found; (found = strstr(rest, DESCRIPTORS));) {
        error_append(message, "%.*s%s", (int)(found - rest), rest, place.text);
        rest = found + strlen(DESCRIPTORS);
        rest += strspn(rest, "0123456789");
    }
    error_append(message, "%s", rest);
}
