/* Loading the NCCL module, and bootstrapping its communicator over the host transport. */
#include "comm/nccl_loader.h"

#include "base/checksum.h"
#include "base/module.h"

#include <dlfcn.h>
#include <stdlib.h>

const nccl_library *nccl_load(moiety_error *why)
{
    const file_path path = module_path("libmoiety_nccl.so");
    if (!path_exists(path.text)) {
        error_set(why, "moiety was built without NCCL; for speed, install it and build again");
        return NULL;
    }
    void *library = dlopen(path.text, RTLD_NOW);
    const nccl_library *table = library ? dlsym(library, NCCL_LIBRARY) : NULL;
    if (!table)
        error_set(why, "NCCL cannot be loaded: %s; for speed, add its folder to LD_LIBRARY_PATH",
                  dlerror());
    return table;
}

/* NCCL refuses two ranks on one GPU, unless NCCL_HOSTID tells it that their hosts differ. */
static moiety_status any_gpu_is_shared(bool *shared, moiety_comm *world, const gpu_device *gpu,
                                       moiety_error *err)
{
    const char *host = getenv("NCCL_HOSTID");
    const uint64_t mine =
        checksum_of(gpu->uuid, sizeof gpu->uuid, host ? checksum_of(host, strlen(host), 0) : 0);
    uint64_t *all;
    const moiety_status status = comm_gather(world, &mine, sizeof mine, (void **)&all, err);
    int64_t duplicates = 0;
    for (int rank = 0; !status && rank < moiety_comm_size(world); rank++)
        duplicates += rank != moiety_comm_rank(world) && all[rank] == mine;
    free(all);
    comm_sum(world, &duplicates, sizeof duplicates, "the check for shared GPUs");
    *shared = duplicates > 0;
    return status ? status : comm_status(world, err);
}

moiety_status nccl_open(transport **out, moiety_comm *world, const gpu_device *gpu,
                        moiety_error *err)
{
    *out = NULL;
    bool shared;
    moiety_status status = any_gpu_is_shared(&shared, world, gpu, err);
    if (!status && shared) error_set(err, "some ranks share a GPU");
    if (status || shared) return status;
    const nccl_library *nccl = nccl_load(err);
    if (moiety_comm_agree(world, nccl ? MOIETY_OK : MOIETY_BAD_INPUT, err) || !nccl)
        return comm_status(world, err);

    const int rank = moiety_comm_rank(world);
    nccl_unique_id id = {{0}};
    const bool has_id = rank > 0 || nccl->get_unique_id(&id, err);
    status = moiety_comm_agree(world, has_id ? MOIETY_OK : MOIETY_DEVICE_FAILED, err);
    if (status) return status;
    comm_sum(world, &id, sizeof id, "the start of NCCL");
    if (comm_lost(world)) return comm_status(world, err);
    *out = nccl->join(&id, rank, moiety_comm_size(world), gpu, world->timeout, &world->cause);
    if (!*out) comm_fail(world, "the start of NCCL"); /* The other ranks are blocked in NCCL. */
    return comm_status(world, err);
}

moiety_status nccl_connect_stages(const mesh *m, moiety_error *err)
{
    if (m->pp == 1 || !m->tensors || !m->tensors->direct) return MOIETY_OK;
    device_buffer words;
    moiety_status status =
        device_buffer_allocate(&words, m->tensors->dev, 4 * sizeof(int32_t), err);
    status = moiety_comm_agree(m->world, status, err);
    for (int side = 0; !status && side < 2; side++) {
        const int stage = mesh_stage(m) + 2 * side - 1, rank = mesh_rank_at_stage(m, stage);
        if (stage < 0 || stage >= m->pp) continue;
        mesh_send(m, rank, (int32_t *)words.memory + side, sizeof(int32_t));
        mesh_receive(m, rank, (int32_t *)words.memory + 2 + side, sizeof(int32_t));
    }
    comm_complete(m->world, "the first messages between pipeline stages");
    if (!status) status = mesh_agree_on_devices(m, err);
    device_buffer_free(&words);
    return status;
}
