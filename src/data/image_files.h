/* Loading image and label files into an image_set. */
#pragma once

#include "base/text.h"
#include "data/images.h"

/* Paths or globs. If `labels` is empty, an image file's labels are in the file whose name has
 * "labels" instead of "images". */
typedef struct {
    const text_list *images, *labels;
    const char *labels_hint; /* for messages: how the user names the label files */
} image_sources;

/* Opens the files, and checks the image sizes, pixels and labels against the model. Close the set
 * even after a failure. */
moiety_status images_open(image_set *set, image_sources from, const image_form *form,
                          int64_t classes, moiety_error *err);
void images_close(image_set *set);

/* These two infer a new model's settings from the data: the channels, height and width of the first
 * file's images, and the number of classes, which is the largest label plus one. */
moiety_status images_find_sizes(image_form *form, image_sources from, moiety_error *err);
moiety_status images_find_classes(int64_t *classes, image_sources from, moiety_error *err);
