/* Scoring the experts and choosing among them, and the gradient of that. A warp takes a token. */
#include "compute/cuda/permute.cuh"
#include "compute/cuda/warps.cuh"

namespace on_gpu
{

/* Far below zero it stays at 2e-22, so that a token's scores never add up to nothing. */
__device__ static float sigmoid(float x)
{
    return 1 / (1 + expf(x < -50 ? 50 : -x));
}

__device__ static float largest_of(const float *x, int64_t count)
{
    float largest = -INFINITY;
    for (int64_t i = lane(); i < count; i += WARP) largest = fmaxf(largest, x[i]);
    return over_lanes<by_largest>(largest);
}

/* A number that is larger for a better candidate, and differs for each. Ties go to the lower index,
 * and NaN comes last. */
typedef unsigned long long standing;
constexpr standing ABOVE_ALL = ~standing{0};

__device__ static standing standing_of(const float *merit, int64_t index)
{
    const float value = merit[index] + 0.0F; /* which makes the two zeros one */
    const uint32_t bits = __float_as_uint(value);
    const uint32_t ordered = value != value ? 0 : bits >> 31 ? ~bits : bits | 0x80000000U;
    return standing{ordered} << 32 | ~static_cast<uint32_t>(index);
}

__device__ static standing best_below(standing limit, const float *merit, int64_t count)
{
    standing best = 0;
    for (int64_t i = lane(); i < count; i += WARP) {
        const standing each = standing_of(merit, i);
        if (each < limit && each > best) best = each;
    }
    return over_lanes<by_largest>(best);
}

__device__ static void close_poor_groups(float *merit, int64_t experts, const scoring &rule)
{
    const int64_t size = experts / rule.groups;
    float *of_groups = merit + experts;
    for (int64_t group = lane(); group < rule.groups; group += WARP) {
        float best = -INFINITY, second = -INFINITY;
        for (const float *each = merit + group * size; each < merit + (group + 1) * size; each++) {
            second = fmaxf(second, fminf(best, *each));
            best = fmaxf(best, *each);
        }
        of_groups[group] = best + second;
    }
    __syncwarp();
    standing last_open = ABOVE_ALL;
    for (int64_t i = 0; i < rule.top_groups; i++)
        last_open = best_below(last_open, of_groups, rule.groups);
    for (int64_t e = lane(); e < experts; e += WARP) {
        if (standing_of(of_groups, e / size) < last_open) merit[e] = -INFINITY;
    }
    __syncwarp();
}

/* `room` is NULL where the logits themselves decide. */
__device__ static void route_token(const routing &r, int64_t token, float *room)
{
    const scoring &rule = r.scoring;
    const int64_t experts = r.logits.cols, k = r.gates.cols;
    const float *logits = tensor_row(r.logits, token);
    float *scores = tensor_row(r.probs, token);
    int32_t *choice = r.choice + token * k;

    /* A softmax's scores are these divided by `all`. */
    const float largest = largest_of(logits, experts);
    float all = 0;
    for (int64_t e = lane(); e < experts; e += WARP)
        all += scores[e] = rule.sigmoid ? sigmoid(logits[e]) : expf(logits[e] - largest);
    all = over_lanes<by_sum>(all);
    const float unit = rule.sigmoid ? 1 : all;
    for (int64_t e = lane(); room && e < experts; e += WARP)
        room[e] = scores[e] / unit + (r.bias ? r.bias[e] : 0);
    __syncwarp();
    if (room && rule.groups > 1) close_poor_groups(room, experts, rule);

    standing latest = ABOVE_ALL;
    float chosen = 0;
    for (int64_t slot = 0; slot < k; slot++) {
        latest = best_below(latest, room ? room : logits, experts);
        const auto expert = static_cast<int32_t>(~latest);
        if (slot % WARP == lane()) choice[slot] = expert;
        chosen += scores[expert];
    }
    const float whole = rule.normalise ? chosen + 1e-20F : unit;
    for (int64_t slot = lane(); slot < k; slot += WARP)
        tensor_row(r.gates, token)[slot] = scores[choice[slot]] / whole * rule.scale;
    __syncwarp();
    for (int64_t e = lane(); e < experts; e += WARP) scores[e] /= all;
}

void route(device *dev, const routing *given, expert_capacity limit)
{
    const routing r = *given;
    const int64_t tokens = r.logits.rows, each = r.logits.cols + r.scoring.groups;
    float *room = nullptr;
    if (r.bias || r.scoring.groups > 1)
        room = static_cast<float *>(
            scratch(as_cuda(dev), static_cast<size_t>(tokens * each) * sizeof *room));
    each_by_warp(dev, tokens, 1, [=] __device__(int64_t token, int64_t) {
        route_token(r, token, room ? room + token * each : nullptr);
    });
    permute_choices(dev, r, limit);
}

/* First with respect to the scores' logarithms, of which the probabilities are a softmax, and so
 * are normalised gates, over the chosen ones. A softmax p gives p * (g - p . g). */
void route_backward(device *dev, tensor dlogits, const routing *given, const float *drow_gate,
                    const float *aux_loss_grad)
{
    const routing r = *given;
    const int64_t experts = dlogits.cols, k = r.gates.cols;
    each_by_warp(dev, dlogits.rows, 1, [=] __device__(int64_t token, int64_t) {
        const float *probs = tensor_row(r.probs, token), *gates = tensor_row(r.gates, token);
        const int32_t *choice = r.choice + token * k, *place = r.place + token * k;
        const auto dgate = [&](int64_t slot) {
            return place[slot] == NO_ROW ? 0 : drow_gate[place[slot]];
        };
        float along = 0;
        for (int64_t slot = 0; slot < k; slot++) along = fmaf(gates[slot], dgate(slot), along);
        const bool gates_are_probs = !r.scoring.normalise && !r.scoring.sigmoid;
        const float mean = warp_dot(probs, aux_loss_grad, experts) + (gates_are_probs ? along : 0);
        along = r.scoring.normalise ? along / r.scoring.scale : 0;
        for (int64_t e = lane(); e < experts; e += WARP) {
            float d = probs[e] * (aux_loss_grad[e] - mean);
            for (int64_t slot = 0; slot < k; slot++) {
                if (choice[slot] == e) d = fmaf(gates[slot], dgate(slot) - along, d);
            }
            /* The slope of log sigmoid(z) is sigmoid(-z). */
            tensor_row(dlogits, token)[e] =
                r.scoring.sigmoid ? d * sigmoid(-tensor_row(r.logits, token)[e]) : d;
        }
    });
}

void z_loss(device *dev, float *losses, tensor dlogits, tensor logits, float scale)
{
    each_by_warp(dev, logits.rows, 1, [=] __device__(int64_t token, int64_t) {
        const float *row = tensor_row(logits, token), largest = largest_of(row, logits.cols);
        float sum = 0;
        for (int64_t e = lane(); e < logits.cols; e += WARP) sum += expf(row[e] - largest);
        sum = over_lanes<by_sum>(sum);
        const float z = logf(sum) + largest, factor = 2 * z * scale / sum;
        if (losses && lane() == 0) losses[token] = z * z;
        for (int64_t e = lane(); dlogits.data && e < logits.cols; e += WARP)
            tensor_row(dlogits, token)[e] += expf(row[e] - largest) * factor;
    });
}

} // namespace on_gpu
