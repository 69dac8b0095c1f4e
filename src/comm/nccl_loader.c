/* Starting NCCL, through the ranks' hosts. */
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
    int64_t twins = 0;
    for (int rank = 0; !status && rank < moiety_comm_size(world); rank++)
        twins += rank != moiety_comm_rank(world) && all[rank] == mine;
    free(all);
    comm_sum(world, &twins, sizeof twins, "the survey of the GPUs");
    *shared = twins > 0;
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
    nccl_unique_id place = {{0}};
    const bool named = rank > 0 || nccl->get_unique_id(&place, err);
    status = moiety_comm_agree(world, named ? MOIETY_OK : MOIETY_DEVICE_FAILED, err);
    if (status) return status;
    comm_sum(world, &place, sizeof place, "the start of NCCL");
    if (comm_lost(world)) return comm_status(world, err);
    *out = nccl->join(&place, rank, moiety_comm_size(world), gpu, world->timeout, &world->cause);
    if (!*out) comm_lose(world, "the start of NCCL"); /* the others are waiting in it */
    return comm_status(world, err);
}
