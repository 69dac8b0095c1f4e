/* Making sure that all ranks were started on the same run. Each check is collective, and may fail
 * on some ranks only. */
#pragma once

#include "base/held_folder.h"
#include "train/run.h"

/* Refuses a rank whose `settings`, an object that this takes over, differ from rank 0's. */
moiety_status require_same_settings(moiety_comm *world, json_object *settings, moiety_error *err);

/* Refuses a rank for which `folder` is not the folder that rank 0 means by it, and has the others
 * hold it. Uses, and removes, a
 * subfolder named `spare`. */
moiety_status require_same_folder(moiety_comm *world, held_folder *folder, const char *spare,
                                  moiety_error *err);
moiety_status refuse_other_folder(const char *folder, moiety_error *err);
