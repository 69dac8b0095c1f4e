/* Labelled images, and splitting an image into the patches that a model embeds. */
#pragma once

#include "base/range.h"
#include "formats/array.h"

enum { MAX_CHANNELS = 64 };

/* The image size, patching and normalization that a model expects. It is zeroed for a text
 * model. */
typedef struct {
    int64_t channels, height, width;
    int64_t kernel, stride, padding; /* of the patches */
    bool class_token;                /* A CLS row comes before the patches. */
    /* uint8 pixels are divided by 255. Then every pixel becomes (pixel - mean) / deviation. */
    float mean[MAX_CHANNELS], deviation[MAX_CHANNELS];
} image_form;

static inline int64_t patch_size(const image_form *form)
{
    return form->channels * form->kernel * form->kernel;
}

/* The number of patches along a side of this length. */
static inline int64_t patches_along(const image_form *form, int64_t length)
{
    return (length + 2 * form->padding - form->kernel) / form->stride + 1;
}

static inline int64_t image_tokens(const image_form *form)
{
    return patches_along(form, form->height) * patches_along(form, form->width) + form->class_token;
}

typedef struct {
    stored_array array;
    bool channels_last;
    int64_t first; /* its first image's number in the set */
} image_file;

/* A zeroed struct is an empty set. */
typedef struct {
    image_form form;
    image_file *files;
    size_t file_count;
    int64_t count;
    int32_t *labels;
    unsigned char *stored; /* a buffer for one image, in its file's dtype and layout */
    uint64_t fingerprint;  /* of the pixels and labels, however they are stored and split */
} image_set;

/* Reads an image of the file into the set's `stored`. */
void image_load(const image_set *set, const image_file *file, mapped_reader *reader, int64_t index);

/* Writes some columns of one row of the loaded image as floats, with uint8 divided by 255. Rows are
 * numbered as in [channels][height][width]. */
void image_read(const image_set *set, const image_file *file, int64_t row, range cols, float *out);

/* Writes image `number` as [image_tokens][patch_size], in which a patch is
 * [channels][kernel][kernel]. The padding and the CLS row are zero. */
void images_cut(const image_set *set, mapped_reader *reader, int64_t number, float *patches);
