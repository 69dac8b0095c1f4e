/* What attention's kernels share: who sees whom, dropout, and the walk over tiles.
 *
 * A block owns some queries of one head and walks over their keys, or owns some keys and walks over
 * their queries. So each result has one writer, and no score outlives its tile. */
#pragma once

#include "compute/cuda/dropout_mask.cuh"
#include "compute/cuda/tiles.cuh"

namespace on_gpu
{

/* Of a query: the log2 of its softmax's divisor, and its output's dot product with its gradient. */
typedef packet<float, 2> query_facts;

struct attention_job {
    tensor q, k, v, dout; /* packed: each head takes `head_floats` */
    tensor out, stats, dq, dk, dv;
    query_facts *facts; /* [heads][T] */
    const int32_t *starts, *key_padding_mask;
    int sequences, heads, kv_heads, head_dim, head_floats, past;
    int ahead, is_async; /* how far a query sees */
    int longest;         /* sequence */
    float scale, dropout;
    row_rng keys;

    __device__ float log2_scale() const { return scale * 1.44269504F; }
};

/* A block's place. With KEYS, its own rows are keys and the others queries; otherwise the reverse.
 * Rows are numbered within their sequence. */
template <class Cores, int OWN, bool KEYS> struct walk {
    static constexpr int THREADS = OWN / WARP_ROWS * WARP;
    static constexpr int OWN_BYTES = OWN * Cores::ROW_BYTES, TILE_BYTES = TILE * Cores::ROW_BYTES;
    static constexpr int DRAWS_ACROSS = (KEYS ? OWN : TILE) / FACTORS_PER_DRAW;
    static constexpr int DRAWS = OWN * TILE / FACTORS_PER_DRAW;

    /* Shared memory holds two pairs of tiles, the dropout, two tiles' facts, and the own rows. */
    static constexpr int KEPT_AT = 4 * TILE_BYTES, FACTS_AT = KEPT_AT + 2 * DRAWS;
    static constexpr int OWN_AT = FACTS_AT + 2 * sizeof(query_facts[TILE]);
    static_assert(OWN_AT % 128 == 0);

    const attention_job &job;
    int start, queries, keys; /* the sequence's first row, and how many it has */
    int head, own;            /* the first own row */
    int col;                  /* of the head, from which this block gathers */
    int from, to;             /* the other rows */

    /* Blocks with the most work start first: those of late queries, and of early keys. */
    __device__ __forceinline__ explicit walk(const attention_job &j) : job(j)
    {
        const auto heads = static_cast<unsigned>(KEYS ? job.kv_heads : job.heads);
        const unsigned sequence = blockIdx.x / heads % static_cast<unsigned>(job.sequences);
        const auto turn =
            static_cast<int>(blockIdx.x / heads / static_cast<unsigned>(job.sequences));
        head = static_cast<int>(blockIdx.x % heads);
        col = static_cast<int>(blockIdx.y) * Cores::WIDTH;
        start = job.starts[sequence];
        queries = job.starts[sequence + 1] - start;
        keys = queries + job.past;
        own = OWN * (KEYS ? turn : (job.longest - 1) / OWN - turn);
        const int position = KEYS ? own : own + job.past;
        from = max(position - (KEYS ? job.ahead : job.is_async), 0) / TILE * TILE;
        to = position + min(OWN + (KEYS ? job.is_async : job.ahead), keys - position);
    }

    __device__ int own_count() const { return (KEYS ? keys : queries) - own; }

    __device__ static uint32_t room(int at)
    {
        return shared_address(shared_memory()) + static_cast<uint32_t>(at);
    }

    __device__ head_rows rows(const tensor &t, int of_head, int first, int end) const
    {
        const int64_t stride = t.stride / Cores::ELEMENTS_PER_WORD;
        return {t.data + (start + first) * stride + int64_t{of_head} * job.head_floats,
                static_cast<int>(stride), end - first};
    }

    __device__ __forceinline__ typename Cores::tile bring_own(const tensor &t, int which) const
    {
        return Cores::template bring<OWN, THREADS>(room(OWN_AT + which * OWN_BYTES),
                                                   rows(t, head, own, own + own_count()));
    }

    struct pair_of_tiles {
        typename Cores::tile first, second;
    };

    /* Into one of two places, by `turn`. */
    __device__ __forceinline__ pair_of_tiles bring_others(const tensor &a, const tensor &b,
                                                          int of_head, int first, int turn) const
    {
        const int at = turn % 2 * 2 * TILE_BYTES, end = KEYS ? queries : keys;
        return {Cores::template bring<TILE, THREADS>(room(at), rows(a, of_head, first, end)),
                Cores::template bring<TILE, THREADS>(room(at + TILE_BYTES),
                                                     rows(b, of_head, first, end))};
    }

    /* How far the key is ahead of the query. */
    __device__ int lead(int own_index, int other_index) const
    {
        return (KEYS ? own_index - other_index : other_index - own_index) - job.past;
    }

    /* The least and the most of those between this warp's rows and a tile. */
    __device__ int least_lead(int other) const
    {
        return lead(own + WARP_ROWS * warp_in_block(), other) - (KEYS ? TILE : WARP_ROWS) + 1;
    }

    __device__ int most_lead(int other) const { return least_lead(other) + TILE + WARP_ROWS - 2; }

    __device__ bool warp_sees(int other) const
    {
        return WARP_ROWS * warp_in_block() < own_count() && least_lead(other) <= job.ahead &&
               most_lead(other) >= -job.is_async;
    }

    /* In base 2, and minus infinity where the query does not see the key. */
    __device__ __forceinline__ fragment<TILE> scores(typename Cores::tile mine,
                                                     typename Cores::tile theirs, int other) const
    {
        fragment<TILE> s = Cores::dots(mine, theirs, job.head_dim);
        const float factor = job.log2_scale();
        s.each([&](float &score, int, int) { score *= factor; });
        const int left = (KEYS ? queries : keys) - other;
        if (left < TILE || most_lead(other) > job.ahead || least_lead(other) < -job.is_async) {
            s.each([&](float &score, int side, int i) {
                const int by = lead(own + own_row(side), other + i);
                if (i >= left || by > job.ahead || by < -job.is_async) score = -INFINITY;
            });
        }
        if (job.key_padding_mask) {
            s.each([&](float &score, int side, int i) {
                const int key = min(KEYS ? own + own_row(side) : other + i, keys - 1);
                if (job.key_padding_mask[start + key] == NO_ROW) score = -INFINITY;
            });
        }
        return s;
    }

    __device__ static uint16_t *kept()
    {
        return reinterpret_cast<uint16_t *>(shared_memory() + KEPT_AT);
    }

    /* By the whole block, after the barrier that ends the last tile. */
    __device__ __forceinline__ void draw_dropout(int query_head, int other) const
    {
        if (job.dropout == 0) return;
        NOT_UNROLLED
        for (auto i = static_cast<int>(threadIdx.x); i < DRAWS; i += THREADS) {
            const int query = (KEYS ? other : own) + i / DRAWS_ACROSS;
            const int key = (KEYS ? own : other) + i % DRAWS_ACROSS * FACTORS_PER_DRAW;
            if (query >= queries || key >= keys) continue;
            const uint64_t first =
                static_cast<uint64_t>(query_head) << 32 | static_cast<uint64_t>(key);
            kept()[i] = static_cast<uint16_t>(
                kept_bits(key_of_row(&job.keys, start + query), first, job.dropout));
        }
        __syncthreads();
    }

    __device__ __forceinline__ void drop(fragment<TILE> &x) const
    {
        if (job.dropout == 0) return;
        const float factor = kept_factor(job.dropout);
        x.each([&](float &value, int side, int i) {
            const int query = KEYS ? i : own_row(side), key = KEYS ? own_row(side) : i;
            const int bits = kept()[query * DRAWS_ACROSS + key / FACTORS_PER_DRAW];
            value *= bits >> key % FACTORS_PER_DRAW & 1 ? factor : 0;
        });
    }

    /* The own rows of t become x, each times its side's factor. */
    __device__ __forceinline__ void put(const tensor &t, const fragment<Cores::WIDTH> &x,
                                        const float (&factors)[2]) const
    {
        UNROLLED
        for (int side = 0; side < 2; side++) {
            if (own_row(side) >= own_count()) continue;
            const int first = col + 2 * (lane() % 4), left = job.head_dim - first;
            float *at =
                tensor_row(t, start + own + own_row(side)) + int64_t{head} * job.head_dim + first;
            UNROLLED
            for (int j = 0; j < Cores::WIDTH; j += 8) {
                const packet<float, 2> two = {{x.at[j / 8][2 * side] * factors[side],
                                               x.at[j / 8][2 * side + 1] * factors[side]}};
                if (j + 1 < left && is_aligned(at, sizeof two)) {
                    *reinterpret_cast<packet<float, 2> *>(at + j) = two;
                } else {
                    if (j < left) at[j] = two.at[0];
                    if (j + 1 < left) at[j + 1] = two.at[1];
                }
            }
        }
    }

    /* On the host. */
    static grid grid_for(const attention_job &j, int own_tiles)
    {
        return {ceil_div(j.longest, OWN) * j.sequences * (KEYS ? j.kv_heads : j.heads), THREADS,
                static_cast<int>(ceil_div(j.head_dim, Cores::WIDTH)),
                static_cast<size_t>(OWN_AT + own_tiles * OWN_BYTES)};
    }
};

/* The width of the tensor cores' heads for this problem, or 0 for fp32. */
int narrow_width(const cuda_device *g, const attention_problem &p);

/* Packs the problem's inputs into scratch memory, and `dout` unless it is none. False if there is
 * nothing to do. */
bool prepare_attention(cuda_device *g, attention_job *job, const attention_problem &p, tensor dout);

} // namespace on_gpu
