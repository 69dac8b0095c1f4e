/* Loading image and label files into an image_set. */
#include "data/image_files.h"

#include "base/checksum.h"
#include "base/folder.h"
#include "data/file_list.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { PIECE = 2048 }; /* values decoded at a time */
enum { MAX_CLASSES = 1 << 24 };

/* Finds an image file's labels by MNIST's naming: train-images-idx3-ubyte goes with
 * train-labels-idx1-ubyte. */
static moiety_status add_labels_beside(text_list *labels, const char *images, const char *fix,
                                       moiety_error *err)
{
    file_path path;
    snprintf(path.text, sizeof path.text, "%s", images);
    char *name = (char *)path_name(path.text), *word = strstr(name, "images");
    char *axes = strstr(name, "idx3") ? strstr(name, "idx3") : strstr(name, "idx4");
    for (size_t i = 0; word && i < strlen("labels"); i++) word[i] = "labels"[i];
    if (axes) axes[3] = '1';
    if (!word && strstr(name, "labels"))
        return REFUSE(err, "%s is named like a file of labels; name only the images", images);
    if (word && path_exists(path.text)) return text_list_add(labels, err, "%s", path.text);
    error_set(err, "%s has no labels", images);
    if (word) error_append(err, ", since there is no %s", path.text);
    error_append(err, "; name their file, as in %s", fix);
    return MOIETY_BAD_INPUT;
}

/* Clear both lists even after a failure. */
static moiety_status pair_files(text_list *images, text_list *labels, image_sources from,
                                moiety_error *err)
{
    moiety_status status = data_files_list(images, from.images, expand_globs, NULL, err);
    if (!status) status = data_files_list(labels, from.labels, expand_globs, NULL, err);
    for (size_t i = 0; !status && !from.labels->count && i < images->count; i++)
        status = add_labels_beside(labels, images->items[i], from.labels_hint, err);
    if (status || images->count == labels->count) return status;
    return REFUSE(err,
                  "there are %zu files of images and %zu of labels; give one label file for each "
                  "image file, in the same order",
                  images->count, labels->count);
}

static moiety_status open_pixels(stored_array *a, const char *path, bool with_data,
                                 moiety_error *err)
{
    const moiety_status status = array_open(a, path, with_data, err);
    if (status) return status;
    if (a->axes < 3)
        return REFUSE(err,
                      "%s has %d ax%ss, and so holds no images; give [count, height, width], or "
                      "that with channels after the count or at the end",
                      path, a->axes, a->axes == 1 ? "i" : "e");
    if (a->is_float || (a->layout.size == 1 && !a->layout.is_signed)) return MOIETY_OK;
    return REFUSE(err,
                  "%s holds integers that are not bytes; save the pixels as uint8, from 0 to "
                  "255, or as float32",
                  path);
}

/* Sets the channels, height and width. */
static void read_sizes(image_form *form, const image_file *file)
{
    const int64_t *length = file->array.length;
    const int first = file->array.axes == 4 && !file->channels_last ? 2 : 1;
    form->channels = file->array.axes == 3 ? 1 : length[file->channels_last ? 3 : 1];
    form->height = length[first];
    form->width = length[first + 1];
}

static bool looks_channels_last(const stored_array *a)
{
    return a->axes == 4 && a->length[3] < a->length[1];
}

static moiety_status fit_sizes(image_file *file, const image_form *form, const char *path,
                               moiety_error *err)
{
    image_form found;
    for (int last = 0; last <= (file->array.axes == 4); last++) {
        file->channels_last = last;
        read_sizes(&found, file);
        if (found.channels == form->channels && found.height == form->height &&
            found.width == form->width)
            return MOIETY_OK;
    }
    file->channels_last = looks_channels_last(&file->array);
    read_sizes(&found, file);
    return REFUSE(
        err,
        "%s has images of %lld x %lld with num_channels %lld, and the model's are %lld x "
        "%lld with %lld; resize them, or use a model of their image_size and num_channels",
        path, (long long)found.height, (long long)found.width, (long long)found.channels,
        (long long)form->height, (long long)form->width, (long long)form->channels);
}

/* Adds the loaded image's pixels to the checksum. Returns whether they are all finite. */
static bool checksum_pixels(const image_set *set, const image_file *file, checksum *sum)
{
    const image_form *form = &set->form;
    bool finite = true;
    for (int64_t row = 0; row < form->channels * form->height; row++) {
        for (int64_t col = 0; col < form->width; col += PIECE) {
            float pixels[PIECE];
            const int64_t count = min_i64(PIECE, form->width - col);
            image_read(set, file, row, (range){col, count}, pixels);
            checksum_add(sum, pixels, (size_t)count * sizeof *pixels);
            for (int64_t i = 0; file->array.is_float && i < count; i++)
                finite = finite && isfinite(pixels[i]);
        }
    }
    return finite;
}

static moiety_status check_pixels(image_set *set, const image_file *file, checksum *sum,
                                  const char *path, moiety_error *err)
{
    const image_form *form = &set->form;
    if (file->array.length[0] == 0) return MOIETY_OK;
    enum { WIDEST_PIXEL = 8 };
    if (!set->stored)
        set->stored = calloc((size_t)(form->channels * form->height * form->width), WIDEST_PIXEL);
    if (!set->stored) return FAIL_MEMORY(err);
    mapped_reader reader = {0};
    int64_t index = 0;
    for (; index < file->array.length[0]; index++) {
        image_load(set, file, &reader, index);
        if (!checksum_pixels(set, file, sum)) break;
    }
    const moiety_status status = mapped_reader_close(&reader, err);
    if (status || index == file->array.length[0]) return status;
    return REFUSE(err, "%s: image %lld has a pixel that is not finite; replace it", path,
                  (long long)index);
}

/* Accepts the shapes [count] and [count, 1]. The labels are copied into memory for label_at. */
static moiety_status open_labels(stored_array *a, const char *path, moiety_error *err)
{
    const moiety_status status = array_open(a, path, true, err);
    if (status) return status;
    if (!a->is_float && a->axes > 0 && a->layout.count == a->length[0])
        return mapped_load(&a->values, err);
    return REFUSE(err,
                  "%s is not a list of whole numbers; save each image's class, from 0, as an "
                  "integer",
                  path);
}

static int64_t label_at(const stored_array *a, int64_t index)
{
    int64_t label;
    const unsigned char *stored = a->values.memory + a->values.part.begin;
    integers_decode(&label, stored + index * a->layout.size, 1, &a->layout);
    return label;
}

static moiety_status add_labels(image_set *set, const stored_array *a, int64_t classes,
                                const char *path, moiety_error *err)
{
    int32_t *all = realloc(set->labels, (size_t)(set->count + a->layout.count + 1) * sizeof *all);
    if (!all) return FAIL_MEMORY(err);
    set->labels = all;
    for (int64_t i = 0; i < a->layout.count; i++) {
        const int64_t label = label_at(a, i);
        if (label < 0 || label >= classes)
            return REFUSE(err,
                          "%s: label %lld at index %lld is outside the model's classes, 0 to %lld; "
                          "number them from 0, or raise num_labels",
                          path, (long long)label, (long long)i, (long long)classes - 1);
        all[set->count++] = (int32_t)label;
    }
    return MOIETY_OK;
}

static moiety_status add_pair(image_set *set, const char *path, const char *labels_path,
                              int64_t classes, checksum *sum, moiety_error *err)
{
    image_file *file = &set->files[set->file_count++];
    stored_array labels = {0};
    file->first = set->count;
    moiety_status status = open_pixels(&file->array, path, true, err);
    if (!status) status = fit_sizes(file, &set->form, path, err);
    if (!status) status = open_labels(&labels, labels_path, err);
    if (!status && labels.layout.count != file->array.length[0])
        status = REFUSE(err,
                        "%s has %lld images, and %s has %lld labels; give the files that belong "
                        "together",
                        path, (long long)file->array.length[0], labels_path,
                        (long long)labels.layout.count);
    if (!status) status = add_labels(set, &labels, classes, labels_path, err);
    array_close(&labels);
    return status ? status : check_pixels(set, file, sum, path, err);
}

moiety_status images_open(image_set *set, image_sources from, const image_form *form,
                          int64_t classes, moiety_error *err)
{
    *set = (image_set){*form};
    text_list images = {0}, labels = {0};
    checksum *sum = checksum_new();
    moiety_status status = pair_files(&images, &labels, from, err);
    set->files = calloc(images.count + 1, sizeof *set->files);
    if (!status && (!sum || !set->files)) status = FAIL_MEMORY(err);
    for (size_t i = 0; !status && i < images.count; i++)
        status = add_pair(set, images.items[i], labels.items[i], classes, sum, err);
    if (!status && images.count && set->count == 0)
        status = REFUSE(err, "too little data: %s holds no image; give some", images.items[0]);
    if (!status && set->count)
        set->fingerprint =
            checksum_of(set->labels, (size_t)set->count * sizeof *set->labels, checksum_value(sum));
    checksum_free(sum);
    text_list_clear(&images);
    text_list_clear(&labels);
    return status;
}

void images_close(image_set *set)
{
    for (size_t i = 0; i < set->file_count; i++) array_close(&set->files[i].array);
    free(set->files);
    free(set->labels);
    free(set->stored);
    *set = (image_set){0};
}

moiety_status images_find_sizes(image_form *form, image_sources from, moiety_error *err)
{
    text_list paths = {0};
    image_file file = {0};
    moiety_status status = data_files_list(&paths, from.images, expand_globs, NULL, err);
    if (!status) status = open_pixels(&file.array, paths.items[0], false, err);
    file.channels_last = looks_channels_last(&file.array);
    read_sizes(form, &file);
    array_close(&file.array);
    text_list_clear(&paths);
    return status;
}

moiety_status images_find_classes(int64_t *classes, image_sources from, moiety_error *err)
{
    text_list images = {0}, labels = {0};
    moiety_status status = pair_files(&images, &labels, from, err);
    *classes = 1;
    for (size_t i = 0; !status && i < labels.count; i++) {
        stored_array a;
        status = open_labels(&a, labels.items[i], err);
        for (int64_t at = 0; !status && at < a.layout.count; at++) {
            const int64_t label = label_at(&a, at);
            if (label < MAX_CLASSES)
                *classes = max_i64(*classes, label + 1);
            else
                status = REFUSE(
                    err, "%s: label %lld at index %lld is too large; number the classes from 0",
                    labels.items[i], (long long)label, (long long)at);
        }
        array_close(&a);
    }
    text_list_clear(&images);
    text_list_clear(&labels);
    return status;
}
