/* Computing the checksum of each rank's copy of the initial weights. */
#include "train/weights_checksum.h"

#include "base/checksum.h"

#include <stdlib.h>
#include <sys/stat.h>

/* Returns a number that is equal on ranks that read the same files. It leaves out device numbers,
 * because machines number a shared file system differently. No two copies of a file have the same
 * inode and the same ctime, which no program can set. */
static uint64_t files_id(const tensor_reader *r, int rank)
{
    uint64_t id = r->buffer ? (uint64_t)rank : 0;
    for (size_t i = 0; i < r->files.count; i++) {
        struct stat s;
        if (stat(r->files.items[i], &s) != 0) return (uint64_t)rank;
        const int64_t stat_fields[] = {(int64_t)s.st_ino, s.st_size,        s.st_mtim.tv_sec,
                                       s.st_mtim.tv_nsec, s.st_ctim.tv_sec, s.st_ctim.tv_nsec};
        id = checksum_of(stat_fields, sizeof stat_fields, id);
    }
    return id;
}

moiety_status weights_checksum(uint64_t *sum, const tensor_reader *r, moiety_comm *world,
                               moiety_error *err)
{
    const int rank = moiety_comm_rank(world), ranks = moiety_comm_size(world);
    const uint64_t mine = files_id(r, rank);
    uint64_t *ids, *partial_sums = NULL, partial_sum = 0;
    moiety_status status = comm_gather(world, &mine, sizeof mine, (void **)&ids, err);
    int index_in_group = 0, group_size = 0;
    for (int i = 0; !status && i < ranks; i++) {
        index_in_group += ids[i] == mine && i < rank;
        group_size += ids[i] == mine;
    }
    if (!status)
        status = moiety_comm_agree(
            world, reader_fingerprint(r, index_in_group, group_size, &partial_sum, err), err);
    if (!status)
        status = comm_gather(world, &partial_sum, sizeof partial_sum, (void **)&partial_sums, err);
    *sum = 0;
    for (int i = 0; !status && i < ranks; i++) *sum += ids[i] == mine ? partial_sums[i] : 0;
    free(ids);
    free(partial_sums);
    return status;
}
