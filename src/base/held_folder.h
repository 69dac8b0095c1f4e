/* A folder that is held open, so that paths into it stay in that folder when it is renamed, and
 * lead nowhere once it is deleted, whatever takes its name. */
#pragma once

#include "base/path.h"

/* All zero is a closed one. */
typedef struct {
    char *name; /* as the user gave it */
    bool is_held;
    int descriptor;
    char anchor[32]; /* the descriptor as a path */
} held_folder;

/* Holds nothing yet. Close it even after a failure. */
moiety_status held_folder_init(held_folder *f, const char *name, moiety_error *err);
void held_folder_close(held_folder *f);

/* Opens the folder that has the name now, unless one is held already. */
moiety_status held_folder_hold(held_folder *f, moiety_error *err);

/* The path for system calls. */
static inline const char *held_folder_path(const held_folder *f)
{
    return f->is_held ? f->anchor : f->name;
}

/* The path for people: the name, or where the folder has moved to. */
file_path held_folder_place(const held_folder *f);

bool held_folder_is_deleted(const held_folder *f);

/* Rewrites the paths for system calls in a message, which may be another process's, for people. */
void held_folder_reword(const held_folder *f, moiety_error *message);
