/* The table of token mixers. */
#include "layers/mixer.h"

static mixer_params declare_attention(param_scope scope, const mixer_spec *spec, int64_t width,
                                      float norm_eps)
{
    return (mixer_params){.attention = attention_declare(scope, &spec->attention, width, norm_eps)};
}

static void init_attention_cache(const context *cx, mixer *m, const mixer *like, int64_t positions,
                                 int64_t cache_rows)
{
    const attention_spec *spec = &m->spec.attention;
    attention_cache *cache = &m->cache.attention;
    *cache = (attention_cache){0};
    if (like && like->spec.kind == MIXER_ATTENTION &&
        rope_equal(&like->spec.attention.rope, &spec->rope)) {
        cache->rope_table = like->cache.attention.rope_table;
    } else if (spec->rope.width) {
        cache->rope_table = alloc_tensor(cx->activations, positions, rope_cols(&spec->rope));
        if (cx->dev) rope_fill(cx->dev, cache->rope_table, &spec->rope);
    }
    if (cache_rows)
        cache->kv_cache =
            alloc_activation(cx, cx->activations, cache_rows, 2 * spec->kv_heads * spec->head_dim);
}

static void copy_attention_prefix(const context *cx, const mixer *m, row_span from, int64_t to)
{
    const tensor cache = m->cache.attention.kv_cache;
    MEMORY(cx, copy, tensor_rows(cache, to, from.count),
           tensor_rows(cache, from.begin, from.count));
}

static void forward_attention(const context *cx, const mixer *m, const sequences *s, tensor x,
                              tensor residual, tensor y, mixer_saved *saved)
{
    attention_forward(cx, &m->spec.attention, &m->params.attention, &m->cache.attention, s, x,
                      residual, y, &saved->attention);
}

static void backward_attention(const context *cx, const mixer *m, const sequences *s,
                               const mixer_saved *saved, tensor dy, tensor dx)
{
    attention_backward(cx, &m->spec.attention, &m->params.attention, &m->cache.attention, s,
                       &saved->attention, dy, dx);
}

static void disable_attention_dropout(mixer_spec *spec)
{
    spec->attention.dropout = 0;
}

static double count_attention(const mixer_spec *spec, int64_t width, int64_t length)
{
    return attention_multiply_adds(&spec->attention, width, length);
}

static mixer_params declare_latent(param_scope scope, const mixer_spec *spec, int64_t width,
                                   float norm_eps)
{
    (void)norm_eps;
    return (mixer_params){.latent = latent_declare(scope, &spec->latent, width)};
}

static void init_latent_cache(const context *cx, mixer *m, const mixer *like, int64_t positions,
                              int64_t cache_rows)
{
    const latent_spec *spec = &m->spec.latent;
    latent_cache *cache = &m->cache.latent;
    *cache = (latent_cache){0};
    if (like && like->spec.kind == MIXER_LATENT &&
        rope_equal(&like->spec.latent.rope, &spec->rope)) {
        cache->rope_table = like->cache.latent.rope_table;
    } else {
        cache->rope_table = alloc_tensor(cx->activations, positions, rope_cols(&spec->rope));
        if (cx->dev) rope_fill(cx->dev, cache->rope_table, &spec->rope);
    }
    if (cache_rows)
        cache->latents = alloc_activation(cx, cx->activations, cache_rows, latent_cache_cols(spec));
}

static void copy_latent_prefix(const context *cx, const mixer *m, row_span from, int64_t to)
{
    const tensor cache = m->cache.latent.latents;
    MEMORY(cx, copy, tensor_rows(cache, to, from.count),
           tensor_rows(cache, from.begin, from.count));
}

static void forward_latent(const context *cx, const mixer *m, const sequences *s, tensor x,
                           tensor residual, tensor y, mixer_saved *saved)
{
    latent_forward(cx, &m->spec.latent, &m->params.latent, &m->cache.latent, s, x, residual, y,
                   &saved->latent);
}

static void backward_latent(const context *cx, const mixer *m, const sequences *s,
                            const mixer_saved *saved, tensor dy, tensor dx)
{
    latent_backward(cx, &m->spec.latent, &m->params.latent, &m->cache.latent, s, &saved->latent, dy,
                    dx);
}

static void disable_latent_dropout(mixer_spec *spec)
{
    spec->latent.dropout = 0;
}

static double count_latent(const mixer_spec *spec, int64_t width, int64_t length)
{
    return latent_multiply_adds(&spec->latent, width, length);
}

static mixer_params declare_delta_net(param_scope scope, const mixer_spec *spec, int64_t width,
                                      float norm_eps)
{
    return (mixer_params){.delta_net = delta_net_declare(scope, &spec->delta_net, width, norm_eps)};
}

static int64_t size_delta_net_state(const mixer_spec *spec)
{
    return delta_state_floats(spec->delta_net);
}

static void forward_delta_net(const context *cx, const mixer *m, const sequences *s, tensor x,
                              tensor residual, tensor y, mixer_saved *saved)
{
    delta_net_forward(cx, &m->spec.delta_net, &m->params.delta_net, m->states, s, x, residual, y,
                      &saved->delta_net);
}

static void backward_delta_net(const context *cx, const mixer *m, const sequences *s,
                               const mixer_saved *saved, tensor dy, tensor dx)
{
    (void)s;
    delta_net_backward(cx, &m->params.delta_net, &saved->delta_net, dy, dx);
}

static void has_no_dropout(mixer_spec *spec)
{
    (void)spec;
}

static double count_delta_net(const mixer_spec *spec, int64_t width, int64_t length)
{
    (void)length;
    return delta_net_multiply_adds(&spec->delta_net, width);
}

const mixer_methods *methods_of(const mixer_spec *spec)
{
    static const mixer_methods mixers[] = {
        [MIXER_ATTENTION] = {.declare = declare_attention,
                             .init_cache = init_attention_cache,
                             .copy_prefix = copy_attention_prefix,
                             .forward = forward_attention,
                             .backward = backward_attention,
                             .disable_dropout = disable_attention_dropout,
                             .multiply_adds = count_attention},
        [MIXER_LATENT] = {.declare = declare_latent,
                          .init_cache = init_latent_cache,
                          .copy_prefix = copy_latent_prefix,
                          .forward = forward_latent,
                          .backward = backward_latent,
                          .disable_dropout = disable_latent_dropout,
                          .multiply_adds = count_latent},
        [MIXER_DELTA_NET] = {.declare = declare_delta_net,
                             .state_floats = size_delta_net_state,
                             .forward = forward_delta_net,
                             .backward = backward_delta_net,
                             .disable_dropout = has_no_dropout,
                             .multiply_adds = count_delta_net},
    };
    return &mixers[spec->kind];
}
