/* From files of images, and of their labels, to a set. */
#pragma once

#include "base/text.h"
#include "data/images.h"

/* Paths or globs. With no labels named, a file's are in the one whose name has "labels" in the
 * place of "images". */
typedef struct {
    const text_list *images, *labels;
    const char *labels_mend; /* how a user names them */
} image_sources;

/* Checks every pixel and label against the model's. Close the set even after a failure. */
moiety_status images_open(image_set *set, image_sources from, const image_form *form,
                          int64_t classes, moiety_error *err);
void images_close(image_set *set);

/* Each reads what a model would have to be for the files: the channels, height and width of the
 * first one's images; and one more than the largest label. */
moiety_status images_find_sizes(image_form *form, image_sources from, moiety_error *err);
moiety_status images_find_classes(int64_t *classes, image_sources from, moiety_error *err);
