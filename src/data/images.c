/* Cutting an image into patches. */
#include "data/images.h"

#include "data/places.h"

void image_read(const image_file *file, const image_form *form, int64_t row, range cols, float *out)
{
    int64_t first = row * form->width + cols.begin, step = 1;
    if (file->channels_last) {
        const int64_t plane = row / form->height, y = row % form->height;
        step = form->channels;
        first =
            ((plane / step * form->height + y) * form->width + cols.begin) * step + plane % step;
    }
    const stored_array *a = &file->array;
    for (int64_t i = 0; i < cols.count; i++) {
        const int64_t at = first + i * step;
        out[i] = a->is_real ? (float)array_real(a, at) : (float)a->data[at] / 255;
    }
}

/* The patch whose corner is at `top` and `left`, which may lie outside the image. */
static void cut_patch(const image_file *file, const image_form *form, int64_t image, int64_t top,
                      int64_t left, float *patch)
{
    const range rows = range_overlap((range){top, form->kernel}, (range){0, form->height});
    const range cols = range_overlap((range){left, form->kernel}, (range){0, form->width});
    for (int64_t channel = 0; cols.count && channel < form->channels; channel++) {
        for (int64_t y = rows.begin; y < range_end(rows); y++) {
            float *out =
                patch + (channel * form->kernel + y - top) * form->kernel + cols.begin - left;
            image_read(file, form, (image * form->channels + channel) * form->height + y, cols,
                       out);
            for (int64_t i = 0; i < cols.count; i++)
                out[i] = (out[i] - form->mean[channel]) / form->deviation[channel];
        }
    }
}

void images_cut(const image_set *set, int64_t number, float *patches)
{
    const image_form *form = &set->form;
    const image_file *file = set->files;
    file += file_holding(&file->first, sizeof *file, set->file_count, number);
    const int64_t size = patch_size(form);
    memset(patches, 0, (size_t)(image_tokens(form) * size) * sizeof *patches);
    patches += form->class_token ? size : 0;
    for (int64_t y = 0; y < patches_along(form, form->height); y++) {
        for (int64_t x = 0; x < patches_along(form, form->width); x++, patches += size)
            cut_patch(file, form, number - file->first, y * form->stride - form->padding,
                      x * form->stride - form->padding, patches);
    }
}
