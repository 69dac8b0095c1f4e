/* Attention's gradients. With p the probabilities and dp = dout . v, the scores' gradient is
 * p * (dp - out . dout). One kernel sums it over keys, and another over queries: working it out
 * twice is the price of adding nothing atomically. */
#include "compute/cuda/attention_job.cuh"

namespace on_gpu
{

static void find_facts(device *dev, query_facts *facts, const attention_problem &p, tensor dout)
{
    const tensor out = p.out, stats = p.stats;
    const int64_t width = p.head_dim;
    each_by_warp(dev, out.rows, p.heads, [=] __device__(int64_t row, int64_t head) {
        const float along = warp_dot(tensor_row(out, row) + head * width,
                                     tensor_row(dout, row) + head * width, width);
        if (lane() == 0) facts[head * out.rows + row] = {{tensor_row(stats, row)[head], along}};
    });
}

template <class Walk> __device__ const query_facts *facts_of(const Walk &w, int head, int query)
{
    return w.job.facts + head * w.job.q.rows + w.start + min(query, w.queries - 1);
}

template <class Cores, int OWN>
__global__ void __launch_bounds__(2 * OWN) for_queries(const __grid_constant__ attention_job job)
{
    const walk<Cores, OWN, false> w(job);
    if (w.own_count() <= 0) return;
    const int kv_head = w.head / (job.heads / job.kv_heads);
    const auto queries = w.bring_own(job.q, 0), douts = w.bring_own(job.dout, 1);
    auto next = w.bring_others(job.k, job.v, kv_head, w.from, 0);
    const query_facts facts[] = {*facts_of(w, w.head, w.own + own_row(0)),
                                 *facts_of(w, w.head, w.own + own_row(1))};
    fragment<Cores::WIDTH> dq = {};
    for (int key = w.from, turn = 1; key < w.to; key += TILE, turn++) {
        const auto [keys, values] = next;
        finish_copies();
        __syncthreads();
        if (key + TILE < w.to) next = w.bring_others(job.k, job.v, kv_head, key + TILE, turn);
        w.draw_dropout(w.head, key);
        if (!w.warp_sees(key)) continue;
        const fragment<TILE> scores = w.scores(queries, keys, key);
        fragment<TILE> d = Cores::dots(douts, values, job.head_dim);
        w.drop(d);
        d.each_with(scores, [&](float &dp, float score, int side, int) {
            dp = two_to_the(score - facts[side].at[0]) * (dp - facts[side].at[1]);
        });
        Cores::gather(dq, d, keys, w.col);
    }
    w.put(job.dq, dq, {job.scale, job.scale});
}

/* A block goes through all the query heads that share its keys. */
template <class Cores, int OWN>
__global__ void __launch_bounds__(2 * OWN) for_keys(const __grid_constant__ attention_job job)
{
    typedef walk<Cores, OWN, true> key_walk;
    const key_walk w(job);
    if (w.own_count() <= 0) return;
    const int sharing = job.heads / job.kv_heads, last_head = (w.head + 1) * sharing - 1;
    auto *room = reinterpret_cast<query_facts(*)[TILE]>(shared_memory() + key_walk::FACTS_AT);
    const auto bring = [&](int head, int query, int turn) {
        const auto i = static_cast<int>(threadIdx.x);
        if (i < TILE)
            start_copy<8>(shared_address(room[turn % 2] + i), facts_of(w, head, query + i));
        return w.bring_others(job.q, job.dout, head, query, turn);
    };
    const auto keys = w.bring_own(job.k, 0), values = w.bring_own(job.v, 1);
    auto next = bring(w.head * sharing, w.from, 0);
    fragment<Cores::WIDTH> dk = {}, dv = {};
    for (int head = w.head * sharing, query = w.from, turn = 0; head <= last_head; turn++) {
        const auto [queries, douts] = next;
        const int this_head = head, other = query;
        query = query + TILE < w.to ? query + TILE : w.from;
        head += query == w.from;
        finish_copies();
        __syncthreads();
        if (head <= last_head) next = bring(head, query, turn + 1);
        w.draw_dropout(this_head, other);
        if (!w.warp_sees(other)) continue;

        const query_facts *facts = room[turn % 2];
        fragment<TILE> p = w.scores(keys, queries, other);
        p.each([&](float &score, int, int i) { score = two_to_the(score - facts[i].at[0]); });
        fragment<TILE> d = Cores::dots(values, douts, job.head_dim);
        w.drop(d);
        d.each_with(p, [&](float &dp, float probability, int, int i) {
            dp = probability * (dp - facts[i].at[1]);
        });
        w.drop(p);
        Cores::gather(dv, p, douts, w.col);
        Cores::gather(dk, d, queries, w.col);
    }
    w.put(job.dk, dk, {job.scale, job.scale});
    w.put(job.dv, dv, {1, 1});
}

template <class Cores, int OWN> static void start(cuda_device *g, const attention_job &job)
{
    cudaStream_t aside = g->side_streams[0];
    order_streams(g, main_stream(g), aside);
    launch(g, for_keys<Cores, OWN>, walk<Cores, OWN, true>::grid_for(job, 2), job);
    launch_on(g, aside, for_queries<Cores, OWN>, walk<Cores, OWN, false>::grid_for(job, 2), job);
    order_streams(g, aside, main_stream(g));
}

/* The sizes keep shared memory within the 99 KB that every supported GPU has. */
void attention_backward(device *dev, const attention_problem *p, tensor dout, tensor dq, tensor dk,
                        tensor dv)
{
    cuda_device *g = as_cuda(dev);
    attention_job job;
    if (!prepare_attention(g, &job, *p, dout)) return;
    job.dq = dq;
    job.dk = dk;
    job.dv = dv;
    find_facts(dev, job.facts, *p, dout);
    switch (narrow_width(g, *p)) {
    case 64: return start<tensor_cores<64>, 64>(g, job);
    case 128: return start<tensor_cores<128>, 64>(g, job);
    default: return start<plain_cores, 64>(g, job);
    }
}

} // namespace on_gpu
