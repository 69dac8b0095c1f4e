/* The experts' activations, with the router's gate folded in. */
#include "compute/cuda/warps.cuh"

namespace on_gpu
{

struct curve {
    float value, slope;
};

/* Unlike a division, a reciprocal has no slow path worth the name. */
__device__ __forceinline__ static float sigmoid(float x)
{
    return __frcp_rn(1 + expf(-fmaxf(x, -80)));
}

__device__ __forceinline__ static curve silu(float x)
{
    const float s = sigmoid(x), value = x * s;
    return {value, fmaf(value, 1 - s, s)};
}

__device__ static curve gelu(float x)
{
    const float below = 0.5F * erfcf(-0.707106781F * x);
    return {x * below, fmaf(x * expf(-0.5F * x * x), 0.39894228F, below)};
}

/* (1 + tanh(u)) / 2 is sigmoid(2u), where u = sqrt(2 / pi) * (x + 0.044715 x^3). */
__device__ static curve gelu_tanh(float x)
{
    const float linear = 1.59576912F, s = sigmoid(x * fmaf(x * x, 0.0713548163F, linear));
    return {x * s, fmaf(x * s * (1 - s), fmaf(x * x, 0.214064449F, linear), s)};
}

/* A NaN stays one. */
__device__ static curve leaky(float x, float slope_below)
{
    return x > 0 ? curve{x, 1}
                 : curve{slope_below == 0 && x < 0 ? 0 : x * slope_below, slope_below};
}

__device__ static curve squared_relu(float x, float factor, float shift)
{
    const float above = leaky(x, 0).value;
    return {fmaf(factor * above, above, shift), 2 * factor * above};
}

static_assert(ACTIVATION_COUNT == 9, "a new activation needs a curve here");

__device__ __forceinline__ static curve ungated(activation kind, float x)
{
    switch (kind) {
    case ACTIVATION_GELU: return gelu(x);
    case ACTIVATION_GELU_TANH: return gelu_tanh(x);
    case ACTIVATION_RELU: return leaky(x, 0);
    case ACTIVATION_LEAKY_RELU: return leaky(x, 0.01F);
    case ACTIVATION_SQUARED_RELU: return squared_relu(x, 1, 0);
    case ACTIVATION_STAR_RELU: return squared_relu(x, 0.8944F, -0.4472F);
    case ACTIVATION_SMELU: return x < 2 ? squared_relu(x + 2, 0.125F, 0) : curve{x, 1};
    default: return silu(x);
    }
}

/* SwiGLU has kernels of its own, which hold no other curve. */
template <bool PAIRED>
static void forward(device *dev, activation kind, tensor hidden, tensor pre, const float *gates)
{
    const int64_t width = hidden.cols;
    each_run<8>(dev, hidden.rows, width, [=] __device__(int64_t row, int64_t col) {
        const float gate = gates ? gates[row] : 1;
        const run<8> a = load<8>(pre, row, col, width);
        const run<8> b = PAIRED ? load<8>(pre, row, width + col) : run<8>{};
        flat_buffer(hidden, row, col, run_of<8>([&](int i) {
                        return (PAIRED ? silu(a.at[i]).value * b.at[i]
                                       : ungated(kind, a.at[i]).value) *
                               gate;
                    }));
    });
}

void activate(device *dev, activation kind, tensor hidden, tensor pre, const float *gate)
{
    (kind == ACTIVATION_SWIGLU ? forward<true> : forward<false>)(dev, kind, hidden, pre, gate);
}

template <bool PAIRED>
static void backward(device *dev, activation kind, tensor dpre, float *dgates, tensor hidden,
                     tensor pre, const float *gates)
{
    const int64_t width = hidden.cols;
    each_by_warp(dev, hidden.rows, 1, [=] __device__(int64_t row, int64_t) {
        const float gate = gates ? gates[row] : 1;
        float dgate = 0;
        for (int64_t col = first_col<8>(); col < width; col += WARP_COLS<8>) {
            run<8> a = load<8>(pre, row, col, width), h = load<8>(hidden, row, col);
            run<8> b = PAIRED ? load<8>(pre, row, width + col) : run<8>{};
            UNROLLED
            for (int i = 0; i < 8; i++) {
                const curve c = PAIRED ? silu(a.at[i]) : ungated(kind, a.at[i]);
                const float other = PAIRED ? b.at[i] : 1, d = h.at[i] * gate;
                dgate = fmaf(h.at[i], c.value * other, dgate);
                a.at[i] = d * other * c.slope;
                b.at[i] = d * c.value;
                h.at[i] = c.value * other * gate;
            }
            flat_buffer(dpre, row, col, width, a);
            if (PAIRED) flat_buffer(dpre, row, width + col, b);
            flat_buffer(hidden, row, col, h);
        }
        dgate = over_lanes<by_sum>(dgate);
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
