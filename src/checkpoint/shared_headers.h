/* The headers of a tensor set's files, of which each rank has read only a part.
 *
 * Sharing them only saves reads. Where it fails, as with a damaged file, each rank reads all
 * headers itself when it opens a listing, and so reports what a single process would. */
#pragma once

#include "checkpoint/listing.h"
#include "comm/comm.h"

/* A zeroed struct has no headers. */
typedef struct {
    file_path folder;
    const char *stem; /* NULL if there are no headers */
    text_list files;
    char *entries; /* the files' tensors, encoded, in the order of the files */
    int64_t bytes;
} shared_headers;

typedef struct {
    const char *folder; /* NULL on a rank that has no such set */
    const char *stem;   /* must outlive the headers */
    /* Each rank may have a copy of its own, which could differ. The headers are then shared only if
     * all ranks turn out to have the same files. */
    bool may_be_copies;
} tensor_set_place;

/* Replaces `h` with the headers of a set, unless it has those already. Rank 0 reads the index, and
 * every header is read by one rank. A single process shares nothing.
 *
 * Collective, with the same status on all ranks. It fails only if memory runs out or a rank is
 * lost. Free `h` even after a failure. */
moiety_status headers_share(shared_headers *h, tensor_set_place place, moiety_comm *world,
                            moiety_error *err);
void headers_free(shared_headers *h);

/* Returns whether `h`, which may be NULL, has the headers of this set. */
bool headers_cover(const shared_headers *h, const char *folder, const char *stem);

/* Like listing_open, but reads no file if `h` covers the set. */
moiety_status listing_open_shared(listing *l, const shared_headers *h, const char *folder,
                                  const char *stem, moiety_error *err);

/* Returns the files, out of `count`, whose headers this rank reads. */
static inline range headers_of_this_rank(size_t count, const moiety_comm *world)
{
    return range_part((int64_t)count, moiety_comm_size(world), moiety_comm_rank(world));
}
