/* The two products that attention is made of, on tensor cores or in fp32.
 *
 * A warp has 16 rows of its own, and meets TILE other rows at a time. It keeps its results as the
 * tensor cores do: lane i has, of each 8 columns, the two from 2 * (i % 4) on, in row i / 4 and
 * then in row i / 4 + 8. */
#pragma once

#include "compute/cuda/warps.cuh"

namespace on_gpu
{

constexpr int WARP_ROWS = 16, TILE = 64;

template <int COLS> struct fragment {
    float at[COLS / 8][4];

    /* Calls `visit(element, side, col)`, where the element's row is own_row(side). */
    template <class Visit> __device__ __forceinline__ void each(const Visit &visit)
    {
        UNROLLED
        for (int j = 0; j < COLS / 8; j++) {
            UNROLLED
            for (int i = 0; i < 4; i++) visit(at[j][i], i / 2, 8 * j + 2 * (lane() % 4) + i % 2);
        }
    }

    /* Likewise `visit(element, other's element, side, col)`. */
    template <class Visit>
    __device__ __forceinline__ void each_with(const fragment &other, const Visit &visit)
    {
        UNROLLED
        for (int j = 0; j < COLS / 8; j++) {
            UNROLLED
            for (int i = 0; i < 4; i++)
                visit(at[j][i], other.at[j][i], i / 2, 8 * j + 2 * (lane() % 4) + i % 2);
        }
    }
};

/* Within the block. */
__device__ __forceinline__ int own_row(int side)
{
    return WARP_ROWS * warp_in_block() + lane() / 4 + 8 * side;
}

/* Rows of one head, padded with zeros to a whole number of WIDTHs. A tile that reaches past the
 * last row has that one again, and the caller gives it no weight. */
struct head_rows {
    const float *first;
    int stride, count;
};

/* For bf16, with heads of one WIDTH. A tile lies in shared memory, with the 16-byte pieces of each
 * row shuffled so that those of eight rows are in different banks. */
template <int HEAD_WIDTH> struct tensor_cores {
    static constexpr int WIDTH = HEAD_WIDTH, ROW_BYTES = 2 * WIDTH, ELEMENTS_PER_WORD = 2;
    typedef uint32_t tile;

    __device__ __forceinline__ static uint32_t place(int row, int piece)
    {
        return static_cast<uint32_t>(row * ROW_BYTES + (piece ^ (row & 7)) * 16);
    }

    /* From the address of a row's first or second piece, that of the one an even number further. It
     * takes fewer registers than `place`, and needs tiles to be aligned to 128 bytes. */
    __device__ __forceinline__ static uint32_t further(uint32_t address, int pieces, int rows)
    {
        return (address ^ static_cast<uint32_t>(pieces % 8 * 16)) +
               static_cast<uint32_t>(pieces / 8 * 128 + rows * ROW_BYTES);
    }

    /* By the whole block. It is there after finish_copies and a barrier. */
    template <int ROWS, int THREADS>
    __device__ __forceinline__ static tile bring(uint32_t room, head_rows from)
    {
        constexpr int PIECES = ROW_BYTES / 16, AT_ONCE = THREADS / PIECES;
        const int piece = static_cast<int>(threadIdx.x % PIECES),
                  first = static_cast<int>(threadIdx.x / PIECES);
        UNROLLED
        for (int row = 0; row < ROWS; row += AT_ONCE)
            start_copy<16>(room + place(first, piece) + static_cast<uint32_t>(row * ROW_BYTES),
                           from.first +
                               (min(first + row, from.count - 1) * from.stride + 4 * piece));
        return room;
    }

    /* Each own row's dot product with each other row. */
    __device__ __forceinline__ static fragment<TILE> dots(tile own, tile other, int /*width*/)
    {
        fragment<TILE> out = {};
        const int i = lane();
        own += place(WARP_ROWS * warp_in_block() + i % 16, i / 16);
        other += place(i % 8 + i / 16 * 8, i / 8 % 2);
        UNROLLED
        for (int piece = 0; piece < WIDTH / 8; piece += 2) {
            uint32_t a[4], b[4];
            load_matrices<false>(a, further(own, piece, 0));
            UNROLLED
            for (int j = 0; j < TILE / 8; j += 2) {
                load_matrices<false>(b, further(other, piece, 8 * j));
                multiply_matrices(out.at[j], a, b[0], b[1]);
                multiply_matrices(out.at[j + 1], a, b[2], b[3]);
            }
        }
        return out;
    }

    /* Adds the other rows, times their weights. */
    __device__ __forceinline__ static void
    gather(fragment<WIDTH> &out, const fragment<TILE> &weights, tile other, int /*col*/)
    {
        other += place(lane() % 16, lane() / 16);
        UNROLLED
        for (int j = 0; j < TILE / 8; j += 2) {
            const float(&left)[4] = weights.at[j], (&right)[4] = weights.at[j + 1];
            const uint32_t a[4] = {pack_bf16(left[0], left[1]), pack_bf16(left[2], left[3]),
                                   pack_bf16(right[0], right[1]), pack_bf16(right[2], right[3])};
            UNROLLED
            for (int piece = 0; piece < WIDTH / 8; piece += 2) {
                uint32_t b[4];
                load_matrices<true>(b, further(other, piece, 8 * j));
                multiply_matrices(out.at[piece], a, b[0], b[1]);
                multiply_matrices(out.at[piece + 1], a, b[2], b[3]);
            }
        }
    }
};

/* For fp32, and heads of any width. A tile stays where it is, and comes through the cache. A block
 * gathers only the WIDTH columns from `col` on. */
struct plain_cores {
    static constexpr int WIDTH = 64, ROW_BYTES = 0, ELEMENTS_PER_WORD = 1;
    typedef head_rows tile;

    template <int ROWS, int THREADS>
    __device__ __forceinline__ static tile bring(uint32_t /*room*/, head_rows from)
    {
        return from;
    }

    template <int COUNT>
    __device__ __forceinline__ static packet<float, COUNT> read(tile t, int row, int col)
    {
        return *reinterpret_cast<const packet<float, COUNT> *>(
            t.first + (min(row, t.count - 1) * t.stride + col));
    }

    __device__ __forceinline__ static fragment<TILE> dots(tile own, tile other, int width)
    {
        fragment<TILE> out = {};
        NOT_UNROLLED
        for (int col = 0; col < width; col += 4) {
            const packet<float, 4> a[] = {read<4>(own, own_row(0), col),
                                          read<4>(own, own_row(1), col)};
            out.each([&](float &sum, int side, int row) {
                const packet<float, 4> b = read<4>(other, row, col);
                UNROLLED
                for (int i = 0; i < 4; i++) sum = fmaf(a[side].at[i], b.at[i], sum);
            });
        }
        return out;
    }

    __device__ __forceinline__ static void
    gather(fragment<WIDTH> &out, const fragment<TILE> &weights, tile other, int col)
    {
        UNROLLED
        for (int j = 0; j < TILE / 8; j++) {
            NOT_UNROLLED
            for (int holder = 0; holder < 4 && 8 * j + 2 * holder < other.count; holder++) {
                UNROLLED
                for (int i = 0; i < 2; i++) {
                    const float of_row[] = {
                        __shfl_sync(ALL_LANES, weights.at[j][i], holder, 4),
                        __shfl_sync(ALL_LANES, weights.at[j][2 + i], holder, 4)};
                    add_row(out, of_row, other, 8 * j + 2 * holder + i, col);
                }
            }
        }
    }

    __device__ __forceinline__ static void add_row(fragment<WIDTH> &out, const float (&weights)[2],
                                                   tile other, int row, int col)
    {
        UNROLLED
        for (int j = 0; j < WIDTH / 8; j++) {
            const packet<float, 2> b = read<2>(other, row, col + 8 * j + 2 * (lane() % 4));
            UNROLLED
            for (int i = 0; i < 4; i++)
                out.at[j][i] = fmaf(weights[i / 2], b.at[i % 2], out.at[j][i]);
        }
    }
};

} // namespace on_gpu
