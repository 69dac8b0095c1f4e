/* The description of a model: all that its mathematics depends on, as plain data. A new field needs
 * a row in config/settings.c. */
#pragma once

#include "data/images.h"
#include "layers/rope.h"
#include "model/layer_spec.h"

enum { MAX_END_IDS = 16, MAX_LAYERS = 4096 };

/* How one layer departs from the model's description. */
enum { LAYER_DENSE = 1, LAYER_NO_WINDOW = 2 };

/* A language model's layers follow from the fields up to `traits`. A classifier's are its
 * `encoders`, and of those fields it has only the sizes, the scales, which layers are dense, and
 * what its routers share. Its classes are its `vocab`. */
typedef struct {
    const family *family;
    int64_t vocab, width, layers;

    attention_spec attention;
    rope_spec rope;
    qk_norm_kind qk_norm;
    bool qkv_bias, out_bias;

    moe_spec moe;          /* all zero if every layer is dense */
    int64_t shared_hidden; /* of the expert that takes every token beside the routed ones, or 0 */
    bool shared_gated;
    double jitter;      /* that the config asks for in training */
    int64_t mlp_hidden; /* of a dense layer */
    bool mlp_bias;

    double norm_eps;
    /* Of the embeddings, of what attention and the experts add, and of the logits. */
    double embedding_scale, branch_scale, logit_scale;
    bool tied;      /* the head is the embedding */
    int64_t pad_id; /* its embedding starts at zero and learns nothing from look-ups; or -1 */
    double init_deviation;
    int64_t end_ids[MAX_END_IDS]; /* generating stops at any of these */
    int end_count;
    uint8_t traits[MAX_LAYERS];

    encoder_list encoders;
    image_form image;
} model_spec;

static inline bool is_classifier(const model_spec *spec)
{
    return spec->encoders.count > 0;
}

/* Of what one block hands to the next. */
static inline int64_t stream_cols(const model_spec *spec)
{
    return (spec->encoders.at->layer.two_streams ? 2 : 1) * spec->width;
}

layer_spec layer_at(const model_spec *spec, int64_t layer);

/* Only for a classifier. */
const encoder_spec *encoder_with(const model_spec *spec, int64_t layer);

/* One table has the angles of every encoder side by side. These are a layer's columns. */
range angle_cols(const model_spec *spec, int64_t layer);

static inline int64_t first_end_id(const model_spec *spec)
{
    return spec->end_count ? spec->end_ids[0] : -1;
}

static inline bool layer_is_routed(const model_spec *spec, int64_t layer)
{
    return !(spec->traits[layer] & LAYER_DENSE);
}

static inline int64_t routed_among(const model_spec *spec, range layers)
{
    int64_t count = 0;
    for (int64_t layer = layers.begin; layer < range_end(layers); layer++)
        count += layer_is_routed(spec, layer);
    return count;
}

static inline int64_t routed_layers(const model_spec *spec)
{
    return routed_among(spec, (range){0, spec->layers});
}
