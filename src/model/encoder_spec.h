/* The description of xFormers' encoders. Each is a run of equal blocks, which may have a patch
 * embedding and position embeddings before it. */
#pragma once

#include "model/block_spec.h"

typedef enum { POSITIONS_NONE, POSITIONS_SINE, POSITIONS_LEARNED, POSITIONS_VOCAB } position_kind;

typedef struct {
    position_kind kind;
    int64_t length; /* of a learned table, without the class token */
    bool class_token;
    int64_t vocab; /* only for POSITIONS_VOCAB */
    float dropout; /* only for POSITIONS_VOCAB */
} position_spec;

/* The patch embedding, which is a convolution. It is zeroed in a model without patches. */
typedef struct {
    int64_t channels, kernel, stride, padding;
} patch_spec;

typedef struct {
    int64_t layers;
    block_spec block;
    patch_spec patches;
    position_spec positions;
} encoder_spec;

enum { MAX_ENCODERS = 128, MAX_PATCH_SIDE = 512 };

typedef struct {
    int count;
    encoder_spec at[MAX_ENCODERS];
} encoder_list;

/* Returns what the blocks of all encoders have in common. */
static inline block_spec encoder_block(int64_t width)
{
    return (block_spec){.width = width,
                        .norm = {LAYER_NORM, 1e-5F},
                        .branch_scale = 1,
                        .residual_scale = 1,
                        .mixer = {MIXER_ATTENTION, .attention = {.fused_qkv = true}},
                        .init = {.by_fan_in = true}};
}

/* An encoder has either routed experts or a dense MLP. This describes whichever it has. */
static inline experts_spec encoder_experts(const block_spec *spec)
{
    return spec->ffn.moe.experts ? spec->ffn.moe.expert : spec->ffn.mlp.expert;
}
