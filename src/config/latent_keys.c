/* The config keys of multi-head latent attention. */
#include "config/mixer_keys.h"
#include "config/rope_keys.h"

/* transformers does not give rms_norm_eps to the latents' norms. */
#define LATENT_NORM_EPS 1e-6F

/* A config that transformers saved has these keys, although they follow from the others. Unless it
 * was set, num_key_value_heads is the largest model's, and has no effect on one with fewer heads.
 */
static void check_derived_keys(key_reader *r, const latent_spec *a, int64_t rope_dim)
{
    const json_object *kv_heads = key_given(r, "num_key_value_heads");
    REQUIRE(r, !kv_heads || json_as_int(kv_heads) >= a->heads, "num_key_value_heads",
            ", but latent attention makes a key for each head; use num_attention_heads, %lld",
            (long long)a->heads);
    const json_object *head_dim = key_given(r, "head_dim");
    REQUIRE(r, !head_dim || json_as_double(head_dim) == (double)rope_dim, "head_dim",
            ", but in latent attention it means qk_rope_head_dim, which is %lld; remove it, and "
            "set qk_nope_head_dim, qk_rope_head_dim and v_head_dim",
            (long long)rope_dim);
}

static void describe_latent(key_reader *r, model_spec *spec)
{
    const family *f = spec->family;
    spec->mixers[LAYER_FULL] = (mixer_spec){MIXER_LATENT, .latent = {.norm_eps = LATENT_NORM_EPS}};
    latent_spec *a = &spec->mixers[LAYER_FULL].latent;
    a->heads = read_head_count(r, spec);
    if (key_value(r, "q_lora_rank")) a->query_rank = key_size(r, "q_lora_rank", MAX_SIZE);
    a->kv_rank = key_size(r, "kv_lora_rank", MAX_SIZE);
    const int64_t rope_dim = key_size(r, "qk_rope_head_dim", MAX_HEAD_DIM / 2);
    REQUIRE(r, rope_dim % 2 == 0, "qk_rope_head_dim",
            ", but RoPE rotates pairs of dimensions; use an even number");
    a->nope_dim = key_size(r, "qk_nope_head_dim", MAX_HEAD_DIM - rope_dim);
    a->value_dim = key_size(r, "v_head_dim", MAX_HEAD_DIM);
    check_derived_keys(r, a, rope_dim);

    a->rope = read_rope(r, f, rope_dim);
    a->interleaves_rope = key_enables_part(r, f->attention.interleaves_rope);
    a->scale = (float)(yarn_score_factor(r, &a->rope) / sqrt((double)(a->nope_dim + rope_dim)));
    a->bias = key_enables_part(r, f->attention.qkv_bias);
    a->dropout = key_dropout_rate(r, "attention_dropout");
}

static void add_latent_settings(settings_sink *sink, const model_spec *spec)
{
    const latent_spec *a = &spec->mixers[LAYER_FULL].latent;
    const setting all[] = {
        {"model.num_attention_heads", (double)a->heads, NO_DEFAULT, INTEGER, true},
        {"model.q_lora_rank", (double)a->query_rank, 0, INTEGER, true},
        {"model.kv_lora_rank", (double)a->kv_rank, NO_DEFAULT, INTEGER, true},
        {"model.qk_nope_head_dim", (double)a->nope_dim, NO_DEFAULT, INTEGER, true},
        {"model.qk_rope_head_dim", (double)a->rope.width, NO_DEFAULT, INTEGER, true},
        {"model.v_head_dim", (double)a->value_dim, NO_DEFAULT, INTEGER, true},
        {"model.attention_bias", a->bias, 0, FLAG, true},
        {"model.rope_interleave", a->interleaves_rope, NO_DEFAULT, FLAG},
        {"model.attention_scale", a->scale, NO_DEFAULT, REAL},
        {"model.attention_dropout", a->dropout, 0, REAL},
    };
    settings_add(sink, all, COUNT_OF(all));
    add_rope_settings(sink, "model.", &a->rope, a->rope.width);
}

static void write_latent_keys(json_object *out, const model_spec *spec)
{
    const latent_spec *a = &spec->mixers[LAYER_FULL].latent;
    json_object_object_add(out, "num_key_value_heads", json_object_new_int64(a->heads));
    /* In transformers, a value of these, even null, would replace the one that it derives. */
    json_remove(out, "head_dim");
    json_remove(out, "qk_head_dim");
    write_rope_keys(out, &a->rope);
}

const mixer_keys latent_keys = {.describe = describe_latent,
                                .add_settings = add_latent_settings,
                                .write_keys = write_latent_keys};
