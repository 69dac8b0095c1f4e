/* The config keys of grouped-query attention. */
#include "config/layer_heads.h"
#include "config/mixer_keys.h"
#include "config/rope_keys.h"

int64_t read_head_count(key_reader *r, const model_spec *spec)
{
    const family *f = spec->family;
    const int64_t heads = key_size(r, "num_attention_heads", MAX_HEADS);
    REQUIRE(r, !f->attention.heads_divide_width || spec->width % heads == 0, "num_attention_heads",
            ", and in transformers' %s it must divide hidden_size, %lld; use a divisor",
            f->model_type, (long long)spec->width);
    return heads;
}

static void read_heads(key_reader *r, const model_spec *spec, attention_spec *a)
{
    const family *f = spec->family;
    a->heads = read_head_count(r, spec);
    a->kv_heads =
        key_integer_or(r, note_if_defaulted(r, "num_key_value_heads"), 1, MAX_HEADS, a->heads);
    REQUIRE(r, a->heads % a->kv_heads == 0, "num_key_value_heads",
            ", which does not divide num_attention_heads, %lld; use a divisor, such as 1 or %lld",
            (long long)a->heads, (long long)a->heads);

    a->head_dim = key_integer_or(r, "head_dim", 2, MAX_HEAD_DIM, spec->width / a->heads);
    const bool usable = a->head_dim >= 2 && a->head_dim <= MAX_HEAD_DIM && a->head_dim % 2 == 0;
    if (!key_value(r, "head_dim"))
        REQUIRE(r, usable, "num_attention_heads",
                ", so head_dim is %lld for a hidden_size of %lld, but RoPE rotates pairs of "
                "dimensions; set head_dim to an even number up to %d",
                (long long)a->head_dim, (long long)spec->width, MAX_HEAD_DIM);
    REQUIRE(r, usable, "head_dim", ", but RoPE rotates pairs of dimensions; use an even number");
    if (!usable) a->head_dim = 2;
    REQUIRE(r, !f->attention.heads_fill_width || a->heads * a->head_dim == spec->width, "head_dim",
            ", but in %s, num_attention_heads * head_dim must equal hidden_size; leave it out",
            f->model_type);
    a->scale = f->attention.unscaled ? 1
               : f->multipliers      ? (float)key_number(r, "attention_multiplier", 0)
                                     : 1 / sqrtf((float)a->head_dim);
}

static void describe_attention(key_reader *r, model_spec *spec)
{
    const attention_parts *parts = &spec->family->attention;
    attention_spec *full = &spec->mixers[LAYER_FULL].attention;
    attention_spec *sliding = &spec->mixers[LAYER_SLIDING].attention;
    if (key_enables_part(r, (part_switch){true, parts->qk_norm_key}))
        full->qk_norm = parts->qk_norm;
    full->qkv_bias = key_enables_part(r, parts->qkv_bias);
    full->out_bias = key_enables_part(r, parts->out_bias);
    read_heads(r, spec, full);
    full->zero_centered_norms = spec->family->norm == RMS_NORM_ZERO_CENTERED;
    full->values = parts->normalizes_values ? VALUES_NORMALIZED : VALUES_PROJECTED;
    full->has_sinks = parts->sinks;
    full->has_output_gate = parts->output_gate;
    if (!parts->by_layer_type) full->rope = read_rope(r, spec->family, full->head_dim);
    full->dropout = key_dropout_rate(r, "attention_dropout");
    REQUIRE(r, !parts->clips_qkv || !key_value(r, "clip_qkv"), "clip_qkv",
            ", which this version does not support; set it to null");

    const int64_t window = sliding->window;
    *sliding = *full;
    sliding->window = window;
    if (parts->by_layer_type) describe_heads_by_layer_type(r, spec);
}

static void add_attention_settings(settings_sink *sink, const model_spec *spec)
{
    const attention_spec *a = &spec->mixers[LAYER_SLIDING].attention;
    const setting all[] = {
        {"model.num_attention_heads", (double)a->heads, NO_DEFAULT, INTEGER, true},
        {"model.num_key_value_heads", (double)a->kv_heads, NO_DEFAULT, INTEGER, true},
        {"model.head_dim", (double)a->head_dim, NO_DEFAULT, INTEGER, true},
        {"model.qkv_bias", a->qkv_bias, 0, FLAG, true},
        {"model.use_qk_norm", a->qk_norm != QK_NORM_NONE, 0, FLAG, true},
        {"model.sliding_window", (double)a->window, NO_DEFAULT},
        {"model.attention_multiplier", a->scale, 1 / sqrtf((float)a->head_dim), REAL},
        {"model.attention_dropout", a->dropout, 0, REAL},
    };
    settings_add(sink, all, COUNT_OF(all));
    add_rope_settings(sink, "model.", &a->rope, a->head_dim);
    if (!spec->family || spec->family->attention.by_layer_type) add_full_layer_settings(sink, spec);
}

static void write_attention_keys(json_object *out, const model_spec *spec)
{
    const attention_spec *a = &spec->mixers[LAYER_SLIDING].attention;
    json_object_object_add(out, "num_key_value_heads", json_object_new_int64(a->kv_heads));
    json_object_object_add(out, "head_dim", json_object_new_int64(a->head_dim));
    if (spec->family->attention.by_layer_type)
        write_heads_by_layer_type(out, spec);
    else
        write_rope_keys(out, &a->rope);
}

const mixer_keys attention_keys = {.describe = describe_attention,
                                   .add_settings = add_attention_settings,
                                   .write_keys = write_attention_keys};
