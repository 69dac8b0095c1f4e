/* Checking that all ranks were started with the same settings and the same output folder. */
#pragma once

#include "base/held_folder.h"
#include "train/run.h"

/* Collective: fails on each rank whose `settings` object differs from rank 0's, and only on those
 * ranks. Takes ownership of `settings`. */
moiety_status require_same_settings(moiety_comm *world, json_object *settings, moiety_error *err);

/* Collective: checks that `folder` is the same directory on all ranks, and opens it on each. Rank 0
 * creates a marker in the subfolder `scratch_name` for the others to find, and then removes it. */
moiety_status require_same_folder(moiety_comm *world, held_folder *folder, const char *scratch_name,
                                  moiety_error *err);

/* Returns the error of a rank on which `folder` is a different directory than on rank 0. */
moiety_status refuse_unshared_folder(const char *folder, moiety_error *err);
