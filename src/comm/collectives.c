/* Collectives over sharded arrays. Peers are listed from the next rank on, so that not all ranks
 * turn to the same one first. */
#include "comm/collectives.h"

range shard_of(int64_t size, group g, int index)
{
    const range blocks = range_part(size / SUMS_BLOCK, g.size, index);
    return (range){blocks.begin * SUMS_BLOCK, blocks.count * SUMS_BLOCK};
}

int shard_with(int64_t size, group g, int64_t element)
{
    return (int)range_part_with(size / SUMS_BLOCK, g.size, element / SUMS_BLOCK);
}

void all_gather(const mesh *m, group g, void *whole, const void *mine, int64_t size,
                size_t element_bytes, const char *what)
{
    const int me = group_index(g, m->rank);
    const size_t my_bytes = (size_t)shard_of(size, g, me).count * element_bytes;
    for (int step = 0; step < g.size; step++) {
        const int peer = (me + step) % g.size;
        const range shard = shard_of(size, g, peer);
        char *place = (char *)whole + (size_t)shard.begin * element_bytes;
        if (peer == me && place == mine) continue;
        mesh_receive(m, group_rank(g, peer), place, (size_t)shard.count * element_bytes);
        mesh_send(m, group_rank(g, peer), mine, my_bytes);
    }
    comm_complete(m->world, what);
}

size_t staging_bytes(const mesh *m, bool gpu)
{
    enum { USUAL = 4 << 20, SECTION_A_GPU = 64 << 20, LEAST_FOR_A_PEER = 64 << 10 };
    if (mesh_dense_dp_size(m) * m->pp == 1) return 0;
    return (size_t)max_i64(gpu ? SECTION_A_GPU : USUAL,
                           (int64_t)mesh_dense_dp_size(m) * LEAST_FOR_A_PEER);
}

void reduce_scatter(const mesh *m, group g, grad_buffer whole, grad_buffer mine, int64_t size,
                    const device_buffer *staging)
{
    device *dev = staging->dev;
    const int me = group_index(g, m->rank);
    const range own = shard_of(size, g, me);
    const grad_buffer in_place = grad_buffer_from(whole, own.begin);
    if (mine.data != in_place.data) dev->ops->add_grads(dev, mine, in_place, own.count);
    if (g.size == 1) return;

    const grad_buffer arrived = {staging->memory, whole.fp32};
    const int64_t piece = (int64_t)(staging->bytes / grad_element_bytes(whole.fp32)) / (g.size - 1);
    for (int64_t done = 0; done < shard_of(size, g, 0).count; done += piece) {
        const range wanted = range_overlap(own, (range){own.begin + done, piece});
        for (int step = 1; step < g.size; step++) {
            const int peer = (me + step) % g.size, rank = group_rank(g, peer);
            const range shard = shard_of(size, g, peer);
            const range theirs = range_overlap(shard, (range){shard.begin + done, piece});
            mesh_receive(m, rank, grad_buffer_from(arrived, (step - 1) * piece).data,
                         grad_buffer_bytes(whole, wanted.count));
            mesh_send(m, rank, grad_buffer_from(whole, theirs.begin).data,
                      grad_buffer_bytes(whole, theirs.count));
        }
        comm_complete(m->world, "the reduce-scatter of gradients");
        for (int step = 1; step < g.size; step++)
            dev->ops->add_grads(dev, grad_buffer_from(mine, done),
                                grad_buffer_from(arrived, (step - 1) * piece), wanted.count);
    }
}

void sum_with_peer(const mesh *m, int peer, grad_buffer sums, int64_t count,
                   const device_buffer *staging)
{
    const grad_buffer arrived = {staging->memory, sums.fp32};
    const int64_t piece = (int64_t)(staging->bytes / grad_element_bytes(sums.fp32));
    for (int64_t done = 0; done < count; done += piece) {
        const int64_t part = min_i64(piece, count - done);
        mesh_receive(m, peer, arrived.data, grad_buffer_bytes(sums, part));
        mesh_send(m, peer, grad_buffer_from(sums, done).data, grad_buffer_bytes(sums, part));
        comm_complete(m->world, "the exchange of the tied embedding's gradient");
        staging->dev->ops->add_grads(staging->dev, grad_buffer_from(sums, done), arrived, part);
    }
}
