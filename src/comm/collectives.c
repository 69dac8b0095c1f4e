/* All-gather and reduce-scatter over sharded arrays. Each rank lists its peers starting from the
 * next rank, so that not all ranks send to the same peer first. */
#include "comm/collectives.h"

range shard_of(int64_t size, group g, int index)
{
    const range blocks = range_part(size / SUMS_BLOCK, g.size, index);
    return (range){blocks.begin * SUMS_BLOCK, blocks.count * SUMS_BLOCK};
}

int shard_owner(int64_t size, group g, int64_t element)
{
    return (int)range_part_containing(size / SUMS_BLOCK, g.size, element / SUMS_BLOCK);
}

void all_gather(const mesh *m, group g, void *full, const void *mine, int64_t size,
                size_t block_bytes, const char *what)
{
    const int me = group_index(g, m->rank);
    const size_t my_bytes = (size_t)shard_of(size, g, me).count / SUMS_BLOCK * block_bytes;
    for (int step = 0; step < g.size; step++) {
        const int peer = (me + step) % g.size;
        const range shard = shard_of(size, g, peer);
        char *destination = (char *)full + (size_t)shard.begin / SUMS_BLOCK * block_bytes;
        if (peer == me && destination == mine) continue;
        mesh_receive(m, group_rank(g, peer), destination,
                     (size_t)shard.count / SUMS_BLOCK * block_bytes);
        mesh_send(m, group_rank(g, peer), mine, my_bytes);
    }
    comm_complete(m->world, what);
}

size_t staging_bytes(const mesh *m, bool gpu)
{
    enum { CPU_BYTES = 4 << 20, GPU_BYTES = 64 << 20, MIN_BYTES_PER_PEER = 64 << 10 };
    if (mesh_dense_dp_size(m) * m->pp == 1) return 0;
    return (size_t)max_i64(gpu ? GPU_BYTES : CPU_BYTES,
                           (int64_t)mesh_dense_dp_size(m) * MIN_BYTES_PER_PEER);
}

void reduce_scatter(const mesh *m, group g, grad_buffer full, grad_buffer mine, int64_t size,
                    const device_buffer *staging)
{
    device *dev = staging->dev;
    const int me = group_index(g, m->rank);
    const range own = shard_of(size, g, me);
    const grad_buffer in_place = grad_buffer_from(full, own.begin);
    if (mine.data != in_place.data) dev->ops->add_grads(dev, mine, in_place, own.count);
    if (g.size == 1) return;

    const grad_buffer received = {staging->memory, full.fp32};
    const int64_t chunk = (int64_t)(staging->bytes / grad_element_bytes(full.fp32)) / (g.size - 1);
    for (int64_t done = 0; done < shard_of(size, g, 0).count; done += chunk) {
        const range wanted = range_overlap(own, (range){own.begin + done, chunk});
        for (int step = 1; step < g.size; step++) {
            const int peer = (me + step) % g.size, rank = group_rank(g, peer);
            const range shard = shard_of(size, g, peer);
            const range theirs = range_overlap(shard, (range){shard.begin + done, chunk});
            mesh_receive(m, rank, grad_buffer_from(received, (step - 1) * chunk).data,
                         grad_buffer_bytes(full, wanted.count));
            mesh_send(m, rank, grad_buffer_from(full, theirs.begin).data,
                      grad_buffer_bytes(full, theirs.count));
        }
        comm_complete(m->world, "the reduce-scatter of gradients");
        for (int step = 1; step < g.size; step++)
            dev->ops->add_grads(dev, grad_buffer_from(mine, done),
                                grad_buffer_from(received, (step - 1) * chunk), wanted.count);
    }
}

void sum_with_peer(const mesh *m, int peer, grad_buffer grads, int64_t count,
                   const device_buffer *staging)
{
    const grad_buffer received = {staging->memory, grads.fp32};
    const int64_t chunk = (int64_t)(staging->bytes / grad_element_bytes(grads.fp32));
    for (int64_t done = 0; done < count; done += chunk) {
        const int64_t part = min_i64(chunk, count - done);
        mesh_receive(m, peer, received.data, grad_buffer_bytes(grads, part));
        mesh_send(m, peer, grad_buffer_from(grads, done).data, grad_buffer_bytes(grads, part));
        comm_complete(m->world, "the exchange of the tied embedding's gradient");
        staging->dev->ops->add_grads(staging->dev, grad_buffer_from(grads, done), received, part);
    }
}
