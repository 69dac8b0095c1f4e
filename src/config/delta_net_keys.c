/* The config keys of the gated delta-net. */
#include "config/mixer_keys.h"

static void describe_delta_net(key_reader *r, model_spec *spec)
{
    delta_net_spec d = {.grouped_by_key_head = spec->family->layer_types.grouped_by_key_head};
    d.key_heads = key_size(r, "linear_num_key_heads", MAX_HEADS);
    d.value_heads = key_size(r, "linear_num_value_heads", MAX_HEADS);
    REQUIRE(r, d.value_heads % d.key_heads == 0, "linear_num_value_heads",
            ", which is not a multiple of linear_num_key_heads, %lld; use a multiple, such as %lld",
            (long long)d.key_heads, (long long)round_up(d.value_heads, d.key_heads));
    d.key_dim = key_size(r, "linear_key_head_dim", MAX_DELTA_HEAD_DIM);
    d.value_dim = key_size(r, "linear_value_head_dim", MAX_DELTA_HEAD_DIM);
    d.conv_kernel = key_integer(r, "linear_conv_kernel_dim", 1, MAX_DELTA_CONV_KERNEL);
    spec->mixers[LAYER_LINEAR] = (mixer_spec){MIXER_DELTA_NET, .delta_net = d};
}

static void add_delta_net_settings(settings_sink *sink, const model_spec *spec)
{
    const delta_net_spec *d = &spec->mixers[LAYER_LINEAR].delta_net;
    const setting all[] = {
        {"model.linear_num_key_heads", (double)d->key_heads, NO_DEFAULT, INTEGER, true},
        {"model.linear_num_value_heads", (double)d->value_heads, NO_DEFAULT, INTEGER, true},
        {"model.linear_key_head_dim", (double)d->key_dim, NO_DEFAULT, INTEGER, true},
        {"model.linear_value_head_dim", (double)d->value_dim, NO_DEFAULT, INTEGER, true},
        {"model.linear_conv_kernel_dim", (double)d->conv_kernel, NO_DEFAULT, INTEGER, true},
    };
    settings_add(sink, all, COUNT_OF(all));
}

const mixer_keys delta_net_keys = {.describe = describe_delta_net,
                                   .add_settings = add_delta_net_settings};
