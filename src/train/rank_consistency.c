/* Making sure that all ranks were started on the same run. */
#include "train/rank_consistency.h"

#include "base/checksum.h"
#include "base/file.h"
#include "base/folder.h"
#include "base/machine.h"
#include "comm/comm.h"

#include <stdlib.h>

/* A setting that has its usual value may be missing on either side. */
static moiety_status compare(json_object *mine, json_object *first, moiety_error *err)
{
    json_object *either = json_copy(mine);
    json_merge_missing(either, first);
    moiety_status status = MOIETY_OK;
    const char *key;
    const json_object *value;
    JSON_FOREACH (either, key, value) {
        if (json_object_equal(json_object_object_get(mine, key),
                              json_object_object_get(first, key)))
            continue;
        if (!status)
            status = REFUSE(err, "its run differs from rank 0's; give all ranks the same run file, "
                                 "overrides and data:");
        error_append(err, "\n  %s is %s here and %s on rank 0", key, json_quote_key(mine, key).text,
                     json_quote_key(first, key).text);
    }
    json_object_put(either);
    return status;
}

moiety_status require_same_settings(moiety_comm *world, json_object *settings, moiety_error *err)
{
    char *text = json_format(settings, (json_style){0}), *first_text = NULL;
    moiety_status status = moiety_comm_agree(world, text ? MOIETY_OK : FAIL_MEMORY(err), err);
    if (!status) status = comm_broadcast_text(world, text, &first_text, err);
    json_object *first = status ? NULL : json_tokener_parse(first_text);
    if (!status) status = first ? compare(settings, first, err) : FAIL_MEMORY(err);
    json_object_put(first);
    json_object_put(settings);
    free(first_text);
    free(text);
    return status;
}

moiety_status refuse_other_folder(const char *folder, moiety_error *err)
{
    return REFUSE(err,
                  "%s is not the folder that rank 0 writes in; choose one on a file system "
                  "that all ranks share, and start them in the same working directory",
                  folder);
}

moiety_status require_same_folder(moiety_comm *world, held_folder *folder, const char *spare,
                                  moiety_error *err)
{
    if (!world) return MOIETY_OK;
    const bool leads = moiety_comm_rank(world) == 0;
    const double now = machine_seconds();
    uint64_t token = leads ? checksum_of(&now, sizeof now, machine_id()) : 0;
    comm_sum(world, &token, sizeof token, "the check of the output folder");
    const file_path name = path_join(spare, checksum_text(token).text);
    moiety_status status =
        leads ? folder_make(path_join(held_folder_path(folder), name.text).text, err) : MOIETY_OK;
    status = moiety_comm_agree(world, status, err);
    if (!status && path_is_folder(folder->name)) status = held_folder_hold(folder, err);
    if (!status && !path_exists(path_join(held_folder_path(folder), name.text).text))
        status = refuse_other_folder(folder->name, err);
    status = moiety_comm_agree(world, status, err);
    if (leads) folder_remove(path_join(held_folder_path(folder), spare).text, NULL);
    return status;
}
