/* Builds an image classifier's spec from its config, which has the encoders under the key
 * `stack`. */
#include "config/encoders.h"
#include "config/keys.h"

#include <string.h>

static void check_override_keys(key_reader *r)
{
    static const char *const known[] = {"model_type", "stack",      "image_size", "num_channels",
                                        "num_labels", "patch_size", "image_mean", "image_std",
                                        "id2label",   "label2id"};
    const char *key;
    const json_object *unused;
    JSON_FOREACH (r->config->overrides, key, unused) {
        if (r->status) break;
        nearest_word nearest = {.typed = key};
        for (size_t i = 0; i < COUNT_OF(known); i++) nearest_offer(&nearest, known[i]);
        reject_unknown_key(r, nearest);
    }
}

static void read_image_size(key_reader *r, image_form *form)
{
    enum { MAX_SIDE = 1 << 15 };
    const json_object *size = key_given(r, "image_size");
    int64_t *sides[] = {&form->height, &form->width};
    for (size_t i = 0; i < COUNT_OF(sides); i++) {
        const int64_t side = json_as_int(json_item_count(size) == 2 ? json_item(size, i) : size);
        REQUIRE(r, side >= 1 && side <= MAX_SIDE, "image_size",
                "; use an integer from 1 to %d, or [height, width]", MAX_SIDE);
        *sides[i] = clamp_i64(side, 1, MAX_SIDE);
    }
}

static void read_per_channel(key_reader *r, const char *key, int64_t channels, double min,
                             float default_value, float *out)
{
    const json_object *given = key_given(r, key);
    for (int64_t i = 0; i < channels; i++) {
        const bool is_per_channel = json_item_count(given) == (size_t)channels;
        const json_object *value = is_per_channel ? json_item(given, (size_t)i) : given;
        const double number = !given ? default_value : json_as_double(value);
        const bool valid = (!given || json_is_number(value)) && number >= min && number <= 1e30;
        REQUIRE(r, valid, key, "; use a number from %g to 1e30, or a list of %lld", min,
                (long long)channels);
        out[i] = valid ? (float)number : default_value;
    }
}

/* If the first stack has no patch embedding, it gets non-overlapping patches of patch_size. */
static void read_patches(key_reader *r, encoder_spec *first, image_form *form)
{
    patch_spec *p = &first->patches;
    const bool has_patch_size = key_given(r, "patch_size") != NULL;
    REQUIRE(r, has_patch_size != (p->kernel > 0), "patch_size",
            "; give either that, such as model.config.patch_size=4, or the first stack's "
            "patch_embedding_config");
    if (!p->kernel) {
        const int64_t side = key_integer(r, "patch_size", 1, MAX_PATCH_SIDE);
        *p = (patch_spec){form->channels, side, side};
    }
    REQUIRE(r, p->channels == form->channels, "num_channels",
            ", but the patch embedding's in_channels is %lld; make them equal",
            (long long)p->channels);
    form->kernel = p->kernel;
    form->stride = p->stride;
    form->padding = p->padding;
    form->class_token = first->positions.class_token;
    REQUIRE(r, min_i64(form->height, form->width) + 2 * p->padding >= p->kernel, "image_size",
            ", smaller than a patch of %lld; use smaller patches", (long long)p->kernel);
    REQUIRE(r, image_tokens(form) <= MAX_SIZE, "image_size",
            ", which makes more than %d patches; use larger ones", MAX_SIZE);
}

/* Returns the number of trailing pixels that no patch covers, along a side of `length` pixels. */
static int64_t uncovered_pixels(const image_form *form, int64_t length)
{
    const int64_t covered = (patches_along(form, length) - 1) * form->stride + form->kernel;
    return max_i64(length + form->padding - covered, 0);
}

static void note_uncovered_pixels(key_reader *r, const image_form *form)
{
    const long long rows = uncovered_pixels(form, form->height),
                    cols = uncovered_pixels(form, form->width);
    if (!r->status && r->notes && rows + cols)
        r->status = text_list_add(r->notes, r->err,
                                  "the patches do not fill an image, so the model never sees its "
                                  "last %lld rows and %lld columns",
                                  rows, cols);
}

/* Starts the error message for a key of an encoder, and returns true so that the caller appends the
 * rest. Returns false if the reader already has an error. */
static bool start_encoder_error(key_reader *r, const model_spec *spec, int encoder, const char *key)
{
    if (r->status) return false;
    r->status = REFUSE(r->err, "%sstack.", config_key_location(r->config, "stack"));
    if (spec->encoders.count > 1) error_append(r->err, "%d.", encoder);
    error_append(r->err, "%s ", key);
    return true;
}

static void check_embeddings(key_reader *r, const model_spec *spec)
{
    const position_spec *p = &spec->encoders.at->positions;
    const long long patches = image_tokens(&spec->image) - p->class_token;
    if (p->kind == POSITIONS_VOCAB &&
        start_encoder_error(r, spec, 0, "position_encoding_config.name"))
        error_append(r->err, "is vocab, for token ids, but the command gives a stack images; use "
                             "learnable or sine, or moiety.torch.Stack");
    if (p->length && p->length != patches &&
        start_encoder_error(r, spec, 0, "position_encoding_config.seq_len"))
        error_append(r->err,
                     "is %lld, but an image_size of %lld x %lld makes %lld patches; use that",
                     (long long)p->length, (long long)spec->image.height,
                     (long long)spec->image.width, patches);
    for (int i = 1; i < spec->encoders.count; i++) {
        const encoder_spec *e = &spec->encoders.at[i];
        const char *key = e->patches.kernel ? "patch_embedding_config" : "position_encoding_config";
        if ((e->patches.kernel || e->positions.kind) && start_encoder_error(r, spec, i, key))
            error_append(r->err, "is set, but in the command only the first stack can have one; "
                                 "remove it, or use moiety.torch.Stack");
    }
}

static void collect_layers(key_reader *r, model_spec *spec)
{
    for (int i = 0; i < spec->encoders.count; i++) {
        const encoder_spec *e = &spec->encoders.at[i];
        const moe_spec *moe = &e->block.ffn.moe;
        memset(spec->is_dense + spec->layers, !moe->experts, (size_t)e->layers);
        spec->layers += e->layers;
        if (!spec->moe.experts) spec->moe = *moe;
        const bool same_routing =
            moe->experts == spec->moe.experts && moe->router.top_k == spec->moe.router.top_k;
        if (moe->experts && !same_routing && start_encoder_error(r, spec, i, "feedforward_config"))
            error_append(r->err, "has a different number_of_experts or gate than an earlier stack; "
                                 "make them equal, or use moiety.torch.Stack");
    }
}

void describe_classifier(key_reader *r, model_spec *spec)
{
    *spec = (model_spec){.family = &classifier_family, .pad_id = -1, .init_stddev = 0.02};
    check_override_keys(r);
    if (!r->status)
        r->status = encoders_describe(&spec->encoders, key_given(r, "stack"),
                                      config_key_location(r->config, "stack"), r->notes, r->err);
    if (r->status) return;
    encoder_spec *first = spec->encoders.at;
    image_form *form = &spec->image;
    spec->width = first->block.width;
    spec->norm_eps = first->block.norm.eps;
    spec->vocab = key_integer(r, "num_labels", 1, MAX_SIZE);
    form->channels = key_integer(r, "num_channels", 1, MAX_CHANNELS);
    read_image_size(r, form);
    read_per_channel(r, "image_mean", form->channels, -1e30, 0, form->mean);
    read_per_channel(r, "image_std", form->channels, 1e-30, 1, form->deviation);
    read_patches(r, first, form);
    note_uncovered_pixels(r, form);
    check_embeddings(r, spec);
    collect_layers(r, spec);
}
