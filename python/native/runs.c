/* The command, and what Python needs to know of runs and model folders. */
#include "native.h"

#include "checkpoint/model_folder.h"
#include "cli/command.h"
#include "train/trainer.h"

#include <stdlib.h>

moiety_status moiety_py_find_model(char *folder, const char *named, moiety_error *err)
{
    file_path found;
    const moiety_status status = find_model_folder(&found, named, err);
    if (!status) snprintf(folder, PY_PATH_BYTES, "%.*s", PY_PATH_BYTES - 1, found.text);
    return status;
}

const char *moiety_py_tensor_name(const char *model_type, int which, bool in_memory)
{
    static const tensor_role roles[] = {ROLE_ROUTER, ROLE_EXPERT_GATE, ROLE_EXPERT_UP,
                                        ROLE_EXPERT_DOWN};
    const family *f = family_named(model_type);
    if (!f) return NULL;
    const char *stacked = role_stacked_name(f, roles[which]);
    return in_memory && stacked ? stacked : role_name(f, roles[which]);
}

int moiety_py_main(int argc, char **argv, moiety_comm *world)
{
    return run_command_line(argc, argv, world);
}

const char *moiety_py_output_dir(const moiety_run *run)
{
    return run->output.dir;
}

moiety_status moiety_py_folder_is_free(bool *is_free, const moiety_run *run, int64_t step,
                                       moiety_comm *world, moiety_error *err)
{
    run_folder folder = {0};
    const moiety_status status =
        moiety_comm_agree(world, run_folder_open(&folder, run->output.dir, world, err), err);
    *is_free = !status && folder.found <= step;
    run_folder_close(&folder);
    return status == MOIETY_BAD_INPUT ? MOIETY_OK : status;
}

bool moiety_py_is_saving(const moiety_trainer *trainer)
{
    return trainer->saving.under_way;
}

moiety_status moiety_py_leave_save(moiety_trainer *trainer, moiety_error *err)
{
    if (!trainer) return MOIETY_OK;
    const moiety_status status = commit_leave(&trainer->saving, err);
    if (status) held_folder_reword(&trainer->folder.place, err);
    return status;
}

char *moiety_py_metrics(const moiety_trainer *trainer)
{
    return trainer->latest_line ? json_line(trainer->latest_line) : NULL;
}

void moiety_py_free(void *memory)
{
    free(memory);
}
