/* A folder that is kept open by its file descriptor. Paths into it follow the folder when it is
 * renamed. Once it is deleted they fail, even if a new folder takes its name. */
#pragma once

#include "base/path.h"

/* A zeroed struct is a closed folder. */
typedef struct {
    char *name; /* as the user gave it */
    bool is_held;
    int descriptor;
    char descriptor_path[32]; /* the descriptor's path in /proc */
} held_folder;

/* Records the name without opening the folder. Close `f` even after a failure. */
moiety_status held_folder_init(held_folder *f, const char *name, moiety_error *err);
void held_folder_close(held_folder *f);

/* Opens the folder that has the name now, unless `f` is open already. */
moiety_status held_folder_hold(held_folder *f, moiety_error *err);

/* The path to use in system calls. */
static inline const char *held_folder_path(const held_folder *f)
{
    return f->is_held ? f->descriptor_path : f->name;
}

/* The path to show to the user: the given name, or the new path if the folder has moved. */
file_path held_folder_display_path(const held_folder *f);

bool held_folder_is_deleted(const held_folder *f);

/* Replaces the /proc paths in a message with the path to show to the user. The message may come
 * from another rank. */
void held_folder_rewrite_message(const held_folder *f, moiety_error *message);
