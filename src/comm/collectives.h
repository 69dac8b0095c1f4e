/* Collectives over an array that a group has cut into shards, one for each of its ranks.
 *
 * Each shard travels straight between its owner and each other rank. That is as few bytes as a ring
 * moves, and shards may be uneven or empty. Arrays are on the device. */
#pragma once

#include "base/range.h"
#include "comm/mesh.h"
#include "compute/device.h"

/* Of `size` elements, a whole number of blocks, those that the group's index-th rank owns. */
range shard_of(int64_t size, group g, int index);

/* The index of the rank that owns an element. */
int shard_with(int64_t size, group g, int64_t element);

/* Fills `whole` from every rank's shard. This rank's is `mine`, which may lie in its place. */
void all_gather(const mesh *m, group g, void *whole, const void *mine, int64_t size,
                size_t element_bytes, const char *what);

/* Room that the sums below receive into, so that their memory does not grow with the array. */
size_t staging_bytes(const mesh *m, bool gpu);

/* Adds what all ranks have in `whole` for this rank's shard to `mine`, which may lie in its place
 * and then holds this rank's own part already. */
void reduce_scatter(const mesh *m, group g, grad_buffer whole, grad_buffer mine, int64_t size,
                    const device_buffer *staging);

/* Two ranks add each other's sums to their own. */
void sum_with_peer(const mesh *m, int peer, grad_buffer sums, int64_t count,
                   const device_buffer *staging);
