/* Checking that all ranks were started with the same settings and the same output folder. */
#include "train/rank_consistency.h"

#include "base/checksum.h"
#include "base/file.h"
#include "base/folder.h"
#include "base/machine.h"
#include "comm/comm.h"

#include <stdlib.h>

/* Compares the keys of both objects, since either may leave out a setting that has its default
 * value. */
static moiety_status compare_with_rank_zero(json_object *mine, json_object *rank_zero,
                                            moiety_error *err)
{
    json_object *all_keys = json_copy(mine);
    json_merge_missing(all_keys, rank_zero);
    moiety_status status = MOIETY_OK;
    const char *key;
    const json_object *value;
    JSON_FOREACH (all_keys, key, value) {
        if (json_object_equal(json_object_object_get(mine, key),
                              json_object_object_get(rank_zero, key)))
            continue;
        if (!status)
            status = REFUSE(err, "its run differs from rank 0's; give all ranks the same run file, "
                                 "overrides and data:");
        error_append(err, "\n  %s is %s here and %s on rank 0", key, json_quote_key(mine, key).text,
                     json_quote_key(rank_zero, key).text);
    }
    json_object_put(all_keys);
    return status;
}

moiety_status require_same_settings(moiety_comm *world, json_object *settings, moiety_error *err)
{
    char *text = json_format(settings, (json_style){0}), *rank_zero_text = NULL;
    moiety_status status = moiety_comm_agree(world, text ? MOIETY_OK : FAIL_MEMORY(err), err);
    if (!status) status = comm_broadcast_text(world, text, &rank_zero_text, err);
    json_object *rank_zero = status ? NULL : json_tokener_parse(rank_zero_text);
    if (!status)
        status = rank_zero ? compare_with_rank_zero(settings, rank_zero, err) : FAIL_MEMORY(err);
    json_object_put(rank_zero);
    json_object_put(settings);
    free(rank_zero_text);
    free(text);
    return status;
}

moiety_status refuse_unshared_folder(const char *folder, moiety_error *err)
{
    return REFUSE(err,
                  "%s is not the folder that rank 0 writes in; choose one on a file system "
                  "that all ranks share, and start them in the same working directory",
                  folder);
}

moiety_status require_same_folder(moiety_comm *world, held_folder *folder, const char *scratch_name,
                                  moiety_error *err)
{
    if (!world) return MOIETY_OK;
    const bool is_rank_zero = moiety_comm_rank(world) == 0;
    const double now = machine_seconds();
    uint64_t token = is_rank_zero ? checksum_of(&now, sizeof now, machine_id()) : 0;
    comm_sum(world, &token, sizeof token, "the check of the output folder");
    const file_path marker = path_join(scratch_name, checksum_text(token).text);
    moiety_status status =
        is_rank_zero ? folder_make(path_join(held_folder_path(folder), marker.text).text, err)
                     : MOIETY_OK;
    status = moiety_comm_agree(world, status, err);
    if (!status && path_is_folder(folder->name)) status = held_folder_hold(folder, err);
    if (!status && !path_exists(path_join(held_folder_path(folder), marker.text).text))
        status = refuse_unshared_folder(folder->name, err);
    status = moiety_comm_agree(world, status, err);
    if (is_rank_zero) folder_remove(path_join(held_folder_path(folder), scratch_name).text, NULL);
    return status;
}
