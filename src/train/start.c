/* Fingerprinting each rank's copy of the starting weights. */
#include "train/start.h"

#include "base/checksum.h"

#include <stdlib.h>
#include <sys/stat.h>

/* Device numbers are left out, because machines number a shared file system differently. No two
 * copies of a file have the same inode and the same time of change, which no program can set. */
static uint64_t files_identity(const tensor_reader *r, int rank)
{
    uint64_t config_fingerprint = r->whole ? (uint64_t)rank : 0;
    for (size_t i = 0; i < r->files.count; i++) {
        struct stat s;
        if (stat(r->files.items[i], &s) != 0) return (uint64_t)rank;
        const int64_t facts[] = {(int64_t)s.st_ino, s.st_size,        s.st_mtim.tv_sec,
                                 s.st_mtim.tv_nsec, s.st_ctim.tv_sec, s.st_ctim.tv_nsec};
        config_fingerprint = checksum_of(facts, sizeof facts, config_fingerprint);
    }
    return config_fingerprint;
}

moiety_status start_fingerprint(uint64_t *fingerprint, const tensor_reader *r, moiety_comm *world,
                                moiety_error *err)
{
    const int rank = moiety_comm_rank(world), ranks = moiety_comm_size(world);
    const uint64_t mine = files_identity(r, rank);
    uint64_t *identities, *parts = NULL, part = 0;
    moiety_status status = comm_gather(world, &mine, sizeof mine, (void **)&identities, err);
    int before = 0, sharing = 0;
    for (int i = 0; !status && i < ranks; i++) {
        before += identities[i] == mine && i < rank;
        sharing += identities[i] == mine;
    }
    if (!status)
        status = moiety_comm_agree(world, reader_fingerprint(r, before, sharing, &part, err), err);
    if (!status) status = comm_gather(world, &part, sizeof part, (void **)&parts, err);
    *fingerprint = 0;
    for (int i = 0; !status && i < ranks; i++) *fingerprint += identities[i] == mine ? parts[i] : 0;
    free(identities);
    free(parts);
    return status;
}
