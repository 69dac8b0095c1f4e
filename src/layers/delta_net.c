/* The gated delta-net.
 * T tokens, D model width, H value heads, V = H * value_dim, C channels of q, k and v together. */
#include "layers/delta_net.h"

static void declare_projections(delta_net_params *p, param_scope scope, delta_shape s,
                                int64_t width)
{
    const int64_t channels = delta_channels(s), values = delta_value_cols(s), heads = s.value_heads;
    if (s.grouped_by_key_head) {
        const int64_t gates = delta_group_size(s), group_values = values / s.key_heads;
        const fused_rows qkvz = {{s.key_dim, s.key_dim, group_values, group_values}};
        p->qkvz = linear_declare(
            scope, (linear_spec){{"in_proj_qkvz"}, {channels + values}, width, .fused = qkvz});
        p->ba = linear_declare(
            scope, (linear_spec){{"in_proj_ba"}, {2 * heads}, width, .fused = {{gates, gates}}});
    } else {
        const int64_t keys = s.key_heads * s.key_dim;
        p->qkvz = linear_declare(scope, (linear_spec){{"in_proj_qkv", "in_proj_z"},
                                                      {channels, values},
                                                      width,
                                                      .fused = {{keys, keys, values}}});
        p->ba =
            linear_declare(scope, (linear_spec){{"in_proj_b", "in_proj_a"}, {heads, heads}, width});
    }
    p->out = linear_declare(scope, (linear_spec){{"out_proj"}, {width}, values});
}

delta_net_params delta_net_declare(param_scope scope, const delta_net_spec *spec, int64_t width,
                                   float norm_eps)
{
    scope = scope_named(scope, "linear_attn.");
    scope.projection = PROJECTION_ATTENTION;
    delta_net_params p = {.norm_eps = norm_eps};
    declare_projections(&p, scope, *spec, width);
    const int64_t channels = delta_channels(*spec);
    p.conv = declare_param(
        scope, (param_decl){.names = {"conv1d"},
                            .suffix = ".weight",
                            .outputs = {channels},
                            .inputs = spec->conv_kernel,
                            .is_depthwise = true,
                            .init = matrix_initializer(scope.init, channels, spec->conv_kernel)});
    p.a_log =
        declare_param(scope, (param_decl){.names = {"A_log"},
                                          .suffix = "",
                                          .outputs = {spec->value_heads},
                                          .init = {INIT_LOG_OF_UNIFORM, .low = 0.01, .high = 16},
                                          .group = GROUP_NO_DECAY});
    p.dt_bias = declare_vector(scope, "dt_bias", "", spec->value_heads, true);
    p.gain = declare_vector(scope, "norm", ".weight", spec->value_dim, true);
    return p;
}

/* Under ZeRO, the weights may lie elsewhere in the backward pass than in the forward pass. */
static delta_problem with_weights_and_scratch(const context *cx, const delta_net_params *p,
                                              delta_problem problem)
{
    problem.conv = p->conv->value;
    problem.a_log = p->a_log->value.data;
    problem.dt_bias = p->dt_bias->value.data;
    problem.gain = p->gain->value.data;
    problem.convolved = alloc_floats(cx->scratch, problem.out.rows * delta_channels(problem.shape));
    return problem;
}

void delta_net_forward(const context *cx, const delta_net_spec *spec, const delta_net_params *p,
                       tensor states, const sequences *s, tensor x, tensor residual, tensor y,
                       delta_net_saved *saved)
{
    const int64_t tokens = x.rows, channels = delta_channels(*spec);
    const int64_t values = delta_value_cols(*spec);
    const tensor qkvz = alloc_activation(cx, cx->activations, tokens, channels + values);
    const tensor ba = alloc_tensor(cx->activations, tokens, 2 * spec->value_heads);
    const tensor out = alloc_activation(cx, cx->activations, tokens, values);
    float *errors = alloc_floats(cx->activations, tokens * values);
    float *readouts = alloc_floats(cx->activations, tokens * values);
    profile_section(cx->dev, SECTION_PROJECTIONS);
    linear_forward(cx, dense(&p->qkvz), all_rows(x), NO_TENSOR, qkvz); /* [T,C+V] */
    linear_forward(cx, dense(&p->ba), all_rows(x), NO_TENSOR, ba);     /* [T,2H] */

    const size_t mark = cx->scratch->used;
    saved->x = x;
    saved->problem = (delta_problem){.shape = *spec,
                                     .sequences = s->count,
                                     .starts = s->starts,
                                     .cached = s->cached,
                                     .slots = s->state_slots,
                                     .states = states,
                                     .qkvz = qkvz,
                                     .ba = ba,
                                     .eps = p->norm_eps,
                                     .out = out,
                                     .errors = errors,
                                     .readouts = readouts};
    const delta_problem problem = with_weights_and_scratch(cx, p, saved->problem);
    profile_section(cx->dev, SECTION_ATTENTION);
    COMPUTE(cx, gated_delta_rule, &problem); /* [T,V] */
    cx->scratch->used = mark;
    profile_section(cx->dev, SECTION_PROJECTIONS);
    linear_forward(cx, dense(&p->out), all_rows(out), residual, y); /* [T,D] */
}

/* Fills dqkvz and dba, and accumulates the gradients of the weights between the projections. */
static void rule_backward(const context *cx, const delta_net_params *p, delta_problem problem,
                          tensor dy, tensor dqkvz, tensor dba)
{
    const size_t mark = cx->scratch->used;
    const delta_shape s = problem.shape;
    const int64_t tokens = dy.rows, heads = s.value_heads;
    delta_gradients d = {.dqkvz = dqkvz, .dba = dba};
    d.dout = alloc_tensor(cx->scratch, tokens, delta_value_cols(s));
    profile_section(cx->dev, SECTION_PROJECTIONS);
    linear_backward(cx, &p->out, dy, problem.out, d.dout);

    const tensor dconv = alloc_tensor(cx->scratch, 1, delta_channels(s) * s.conv_kernel);
    problem = with_weights_and_scratch(cx, p, problem);
    d.dconv = dconv.data;
    d.decay_parts = alloc_tensor(cx->scratch, tokens, 2 * heads);
    d.gain_parts = alloc_tensor(cx->scratch, ceil_div(tokens, NORM_BLOCK_ROWS), s.value_dim);
    d.dconvolved = alloc_floats(cx->scratch, tokens * delta_channels(s));
    d.work = alloc_floats(cx->scratch, delta_work_floats(s, tokens, cx->mode.gpu));
    profile_section(cx->dev, SECTION_ATTENTION);
    COMPUTE(cx, gated_delta_rule_backward, &problem, &d);
    COMPUTE(cx, sum_rows, p->conv->grad, dconv);
    COMPUTE(cx, sum_rows, p->a_log->grad, tensor_cols(d.decay_parts, 0, heads));
    COMPUTE(cx, sum_rows, p->dt_bias->grad, tensor_cols(d.decay_parts, heads, heads));
    COMPUTE(cx, sum_rows, p->gain->grad, d.gain_parts);
    cx->scratch->used = mark;
}

void delta_net_backward(const context *cx, const delta_net_params *p, const delta_net_saved *saved,
                        tensor dy, tensor dx)
{
    const size_t mark = cx->scratch->used;
    const tensor dqkvz = alloc_tensor(cx->scratch, dy.rows, saved->problem.qkvz.cols);
    const tensor dba = alloc_tensor(cx->scratch, dy.rows, saved->problem.ba.cols);
    rule_backward(cx, p, saved->problem, dy, dqkvz, dba);

    const tensor dx_of_gates = alloc_tensor(cx->scratch, dx.rows, dx.cols);
    profile_section(cx->dev, SECTION_PROJECTIONS);
    linear_backward(cx, &p->qkvz, dqkvz, saved->x, dx);
    linear_backward(cx, &p->ba, dba, saved->x, dx_of_gates);
    add_in_place(cx, dx, dx_of_gates);
    cx->scratch->used = mark;
}

double delta_net_multiply_adds(const delta_net_spec *spec, int64_t width)
{
    const int64_t channels = delta_channels(*spec), values = delta_value_cols(*spec);
    const double projections = (double)(channels + 2 * values + 2 * spec->value_heads);
    /* A state is read for the key, updated, and read for the query. */
    return (double)width * projections + (double)(channels * spec->conv_kernel) +
           3 * (double)(values * spec->key_dim);
}
