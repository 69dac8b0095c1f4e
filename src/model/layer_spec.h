/* The description of one block, and of a stack of like blocks as xFormers' factory gives it. */
#pragma once

#include "layers/attention.h"
#include "layers/moe.h"
#include "model/family.h"

/* Where a branch f has its norm N. */
typedef enum {
    NORM_BEFORE,       /* x + f(N(x)) */
    NORM_AFTER_SUM,    /* N(x + f(x)) */
    NORM_AFTER_BRANCH, /* x + N(f(x)) */
} norm_place;

typedef struct {
    int64_t width;
    /* A row is two streams of that width. Attention reads the second and adds to the first, and the
     * feed-forward part the other way round. */
    bool two_streams;
    norm_place norm_place;
    bool layer_norm;   /* rather than RMSNorm */
    bool closing_norm; /* a third one ends the block */
    float norm_eps;
    float branch_scale, skip_scale; /* not 1 only with NORM_BEFORE, and NORM_AFTER_SUM */

    attention_spec attention;
    int64_t rope_cols; /* 0: nothing turns */
    qk_norm_kind qk_norm;
    bool joined_qkv; /* the queries' tensor has the keys' and the values' rows too */
    bool qkv_bias, out_bias;
    float residual_dropout; /* of what attention adds */

    activation activation;
    int64_t mlp_hidden; /* of a dense block, or else 0 */
    moe_spec moe;       /* of a routed one, or else all zero */
    int64_t shared_hidden;
    bool shared_gated;
    bool mlp_bias;      /* also for experts */
    float feed_dropout; /* of the hidden values, and of what the feed-forward part adds */
} layer_spec;

/* As it is outside training. */
static inline layer_spec without_dropout(layer_spec l)
{
    l.attention.dropout = l.residual_dropout = l.feed_dropout = 0;
    return l;
}

/* How many products an expert's input goes through. */
static inline int up_parts(const layer_spec *l)
{
    return l->activation == ACTIVATION_SWIGLU ? 2 : 1;
}

typedef enum { POSITIONS_NONE, POSITIONS_SINE, POSITIONS_LEARNED, POSITIONS_VOCAB } position_kind;

typedef struct {
    position_kind kind;
    int64_t length; /* of a learned table, without the class token */
    bool class_token;
    int64_t vocab; /* this and the next only for POSITIONS_VOCAB */
    float dropout;
} position_spec;

/* A convolution. All zero is none. */
typedef struct {
    int64_t channels, kernel, stride, padding;
} patch_spec;

/* Patches and then positions come before its first layer. */
typedef struct {
    int64_t layers;
    layer_spec layer;
    double start_gain; /* DeepNorm's, for the starting weights; or 0 */
    patch_spec patches;
    position_spec positions;
} encoder_spec;

/* What all encoders' layers have in common. */
static inline layer_spec encoder_layer(int64_t width)
{
    return (layer_spec){width,           .layer_norm = true, .norm_eps = 1e-5F, .branch_scale = 1,
                        .skip_scale = 1, .joined_qkv = true};
}

enum { MAX_ENCODERS = 128, MAX_PATCH_SIDE = 512 };

typedef struct {
    int count;
    encoder_spec at[MAX_ENCODERS];
} encoder_list;
