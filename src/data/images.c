/* Splitting an image into patches (im2col). */
#include "data/images.h"

#include "data/file_index.h"

void image_load(const image_set *set, const image_file *file, mapped_reader *reader, int64_t index)
{
    const int64_t bytes = file->array.values.part.count / file->array.length[0];
    mapped_read(reader, &file->array.values, (range){index * bytes, bytes}, set->stored);
}

void image_read(const image_set *set, const image_file *file, int64_t row, range cols, float *out)
{
    const image_form *form = &set->form;
    int64_t first = row * form->width + cols.begin, step = 1;
    if (file->channels_last) {
        step = form->channels;
        first = (row % form->height * form->width + cols.begin) * step + row / form->height;
    }
    const stored_array *a = &file->array;
    for (int64_t i = 0; i < cols.count; i++) {
        const int64_t at = first + i * step;
        out[i] =
            a->is_float ? (float)array_float_at(a, set->stored, at) : (float)set->stored[at] / 255;
    }
}

/* Writes the patch whose top left corner is at `top` and `left`, which may be in the padding. */
static void extract_patch(const image_set *set, const image_file *file, int64_t top, int64_t left,
                          float *patch)
{
    const image_form *form = &set->form;
    const range rows = range_overlap((range){top, form->kernel}, (range){0, form->height});
    const range cols = range_overlap((range){left, form->kernel}, (range){0, form->width});
    for (int64_t channel = 0; cols.count && channel < form->channels; channel++) {
        for (int64_t y = rows.begin; y < range_end(rows); y++) {
            float *out =
                patch + (channel * form->kernel + y - top) * form->kernel + cols.begin - left;
            image_read(set, file, channel * form->height + y, cols, out);
            for (int64_t i = 0; i < cols.count; i++)
                out[i] = (out[i] - form->mean[channel]) / form->deviation[channel];
        }
    }
}

void images_cut(const image_set *set, mapped_reader *reader, int64_t number, float *patches)
{
    const image_form *form = &set->form;
    const image_file *file = set->files;
    file += find_file_index(&file->first, sizeof *file, set->file_count, number);
    image_load(set, file, reader, number - file->first);
    const int64_t size = patch_size(form);
    memset(patches, 0, (size_t)(image_tokens(form) * size) * sizeof *patches);
    patches += form->class_token ? size : 0;
    for (int64_t y = 0; y < patches_along(form, form->height); y++) {
        for (int64_t x = 0; x < patches_along(form, form->width); x++, patches += size)
            extract_patch(set, file, y * form->stride - form->padding,
                          x * form->stride - form->padding, patches);
    }
}
