/* The experts' activations, with the router's gate folded in. */
#include "compute/cuda/warps.cuh"

namespace on_gpu
{

struct value_and_slope {
    float value, slope;
};

/* This uses a reciprocal, which unlike a division has no significant slow path. */
__device__ __forceinline__ static float sigmoid(float x)
{
    return __frcp_rn(1 + expf(-fmaxf(x, -80)));
}

__device__ __forceinline__ static value_and_slope silu(float x)
{
    const float s = sigmoid(x), value = x * s;
    return {value, fmaf(value, 1 - s, s)};
}

__device__ static value_and_slope gelu(float x)
{
    const float cdf = 0.5F * erfcf(-0.707106781F * x);
    return {x * cdf, fmaf(x * expf(-0.5F * x * x), 0.39894228F, cdf)};
}

/* (1 + tanh(u)) / 2 is sigmoid(2u), where u = sqrt(2 / pi) * (x + 0.044715 x^3). */
__device__ static value_and_slope gelu_tanh(float x)
{
    const float linear = 1.59576912F, s = sigmoid(x * fmaf(x * x, 0.0713548163F, linear));
    return {x * s, fmaf(x * s * (1 - s), fmaf(x * x, 0.214064449F, linear), s)};
}

/* NaN stays NaN. */
__device__ static value_and_slope leaky(float x, float slope_below)
{
    return x > 0 ? value_and_slope{x, 1}
                 : value_and_slope{slope_below == 0 && x < 0 ? 0 : x * slope_below, slope_below};
}

__device__ static value_and_slope squared_relu(float x, float factor, float shift)
{
    const float above = leaky(x, 0).value;
    return {fmaf(factor * above, above, shift), 2 * factor * above};
}

static_assert(ACTIVATION_COUNT == 9, "a new activation needs a case here");

__device__ __forceinline__ static value_and_slope activation_at(activation kind, float x)
{
    switch (kind) {
    case ACTIVATION_GELU: return gelu(x);
    case ACTIVATION_GELU_TANH: return gelu_tanh(x);
    case ACTIVATION_RELU: return leaky(x, 0);
    case ACTIVATION_LEAKY_RELU: return leaky(x, 0.01F);
    case ACTIVATION_SQUARED_RELU: return squared_relu(x, 1, 0);
    case ACTIVATION_STAR_RELU: return squared_relu(x, 0.8944F, -0.4472F);
    case ACTIVATION_SMELU: return x < 2 ? squared_relu(x + 2, 0.125F, 0) : value_and_slope{x, 1};
    default: return silu(x);
    }
}

/* SwiGLU has kernels of its own (IS_GLU), which hold no code for the other activations. */
template <bool IS_GLU>
static void forward(device *dev, activation kind, tensor hidden, tensor pre, const float *gates)
{
    const int64_t width = hidden.cols;
    for_each_vec<8>(dev, hidden.rows, width, [=] __device__(int64_t row, int64_t col) {
        const float gate = gates ? gates[row] : 1;
        const vec<8> a = load<8>(pre, row, col, width);
        const vec<8> b = IS_GLU ? load<8>(pre, row, width + col) : vec<8>{};
        store(hidden, row, col, make_vec<8>([&](int i) {
                  return (IS_GLU ? silu(a.at[i]).value * b.at[i]
                                 : activation_at(kind, a.at[i]).value) *
                         gate;
              }));
    });
}

void activate(device *dev, activation kind, tensor hidden, tensor pre, const float *gate)
{
    (kind == ACTIVATION_SWIGLU ? forward<true> : forward<false>)(dev, kind, hidden, pre, gate);
}

template <bool IS_GLU>
static void backward(device *dev, activation kind, tensor dpre, float *dgates, tensor hidden,
                     tensor pre, const float *gates)
{
    const int64_t width = hidden.cols;
    for_each_by_warp(dev, hidden.rows, 1, [=] __device__(int64_t row, int64_t) {
        const float gate = gates ? gates[row] : 1;
        float dgate = 0;
        for (int64_t col = first_col<8>(); col < width; col += WARP_COLS<8>) {
            vec<8> a = load<8>(pre, row, col, width), h = load<8>(hidden, row, col);
            vec<8> b = IS_GLU ? load<8>(pre, row, width + col) : vec<8>{};
            UNROLLED
            for (int i = 0; i < 8; i++) {
                const value_and_slope c = IS_GLU ? silu(a.at[i]) : activation_at(kind, a.at[i]);
                const float other = IS_GLU ? b.at[i] : 1, d = h.at[i] * gate;
                dgate = fmaf(h.at[i], c.value * other, dgate);
                a.at[i] = d * other * c.slope;
                b.at[i] = d * c.value;
                h.at[i] = c.value * other * gate;
            }
            store(dpre, row, col, width, a);
            if (IS_GLU) store(dpre, row, width + col, b);
            store(hidden, row, col, h);
        }
        dgate = warp_reduce<sum_op>(dgate);
        if (dgates && lane() == 0) dgates[row] = dgate;
    });
}

void activate_backward(device *dev, activation kind, tensor dpre, float *dgate, tensor hidden,
                       tensor pre, const float *gate)
{
    (kind == ACTIVATION_SWIGLU ? backward<true> : backward<false>)(dev, kind, dpre, dgate, hidden,
                                                                   pre, gate);
}

} // namespace on_gpu
