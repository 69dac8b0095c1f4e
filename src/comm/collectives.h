/* Collectives over a device array that is split into one shard for each rank of a group.
 *
 * Each shard is sent directly between its owner and each other rank. That moves as few bytes as a
 * ring does, and allows uneven and empty shards. */
#pragma once

#include "base/range.h"
#include "comm/mesh.h"
#include "compute/device.h"

/* The elements that the group's rank number `index` owns, of an array of `size` elements. Arrays
 * and shards are whole numbers of gradient blocks. */
range shard_of(int64_t size, group g, int index);

/* The index in the group of the rank that owns an element. */
int shard_owner(int64_t size, group g, int64_t element);

/* Fills `full` from every rank's shard. `mine` is this rank's shard, and may point into `full`
 * for an in-place all-gather. `block_bytes` is the size of SUMS_BLOCK elements. */
void all_gather(const mesh *m, group g, void *full, const void *mine, int64_t size,
                size_t block_bytes, const char *what);

/* The size of the staging buffer that reductions receive into. It does not grow with the array. */
size_t staging_bytes(const mesh *m, bool gpu);

/* Sums this rank's shard of `full` over the group, and adds the sum to `mine`. For an in-place
 * reduce-scatter, `mine` points to this rank's shard within `full`. */
void reduce_scatter(const mesh *m, group g, grad_buffer full, grad_buffer mine, int64_t size,
                    const device_buffer *staging);

/* All-reduces gradients between this rank and one peer. */
void sum_with_peer(const mesh *m, int peer, grad_buffer grads, int64_t count,
                   const device_buffer *staging);
