/* Dequantizing the tensors of a listing, for convert and diff. */
#include "tools/dequantized.h"

#include "base/transpose.h"
#include "checkpoint/tensor_files.h"

#include <stdlib.h>

/* Fills `tensors` and `index_of` with what replaces those of the listing. */
static moiety_status list_values(dequantized *d, listing *l, const quantization_config *config,
                                 listed_tensor *tensors, json_object *index_of, moiety_error *err)
{
    for (const listed_tensor *t = l->tensors; t < l->tensors + l->count; t++) {
        if (holds_scales(l, &t->stored)) continue;
        const int64_t index = (int64_t)json_key_count(index_of);
        listed_tensor *added = &tensors[index];
        *added = *t;
        if (holds_codes(&t->stored)) {
            stored_name name;
            moiety_status status =
                quantized_tensor_open(&d->tensors[index], &added->stored, &name, l, t, config, err);
            if (!status) status = text_list_add(&l->strings, err, "%s", name.text);
            if (status) return status;
            added->stored.name = l->strings.items[l->strings.count - 1];
            added->stored.transposed = false; /* dequantized_read transposes it. */
        }
        if (json_has(index_of, added->stored.name))
            return REFUSE(err, "%s holds %s both quantized and not; remove one of the two",
                          l->files.items[t->file], added->stored.name);
        if (json_object_object_add(index_of, added->stored.name, json_object_new_int64(index)))
            return FAIL_MEMORY(err);
    }
    return MOIETY_OK;
}

moiety_status dequantized_open(dequantized *d, listing *l, moiety_error *err)
{
    *d = (dequantized){.reader = {&l->files}};
    if (l->count == 0) return MOIETY_OK;
    quantization_config config;
    moiety_status status =
        quantization_config_read(&config, path_parent(l->files.items[0]).text, err);
    if (!status) status = refuse_other_quantization(&config, l, err);
    if (status || config.type == DTYPE_F32) return status;

    listed_tensor *tensors = calloc((size_t)l->count, sizeof *tensors);
    json_object *index_of = json_object_new_object();
    d->tensors = calloc((size_t)l->count, sizeof *d->tensors);
    status = tensors && index_of && d->tensors ? list_values(d, l, &config, tensors, index_of, err)
                                               : FAIL_MEMORY(err);
    free(status ? tensors : l->tensors);
    json_object_put(status ? index_of : l->index_of);
    if (status) {
        dequantized_free(d);
        return status;
    }
    l->tensors = tensors;
    l->index_of = index_of;
    l->count = (int64_t)json_key_count(index_of);
    return MOIETY_OK;
}

static moiety_status read_matrix(dequantized *d, const listed_tensor *t, const quantized_tensor *q,
                                 int64_t index, moiety_error *err)
{
    if (d->matrix_tensor == t && d->matrix_index == index) return MOIETY_OK;
    const int64_t size = q->rows * q->cols;
    if (d->matrix_tensor != t) {
        free(d->matrix);
        d->matrix = malloc((size_t)size * sizeof *d->matrix);
    }
    const moiety_status status =
        d->matrix ? quantized_read(&d->reader, q, t->stored.name, (range){index * size, size},
                                   false, d->matrix, err)
                  : FAIL_MEMORY(err);
    d->matrix_tensor = status ? NULL : t;
    d->matrix_index = index;
    return status;
}

moiety_status dequantized_read(dequantized *d, listing *l, const listed_tensor *t, range bytes,
                               void *to, moiety_error *err)
{
    const quantized_tensor *q = d->tensors ? &d->tensors[t - l->tensors] : NULL;
    if (!q || !dtype_is_prequantized(q->type)) return listing_read(l, t, bytes, to, err);
    const range elements = elements_in(bytes, DTYPE_F32);
    if (q->type == DTYPE_FP8)
        return quantized_read(&d->reader, q, t->stored.name, elements, false, to, err);
    const int64_t size = q->rows * q->cols;
    moiety_status status = MOIETY_OK;
    for (int64_t i = elements.begin / size; !status && i * size < range_end(elements); i++) {
        const range part = range_overlap(elements, (range){i * size, size});
        status = read_matrix(d, t, q, i, err);
        if (!status)
            copy_transposed((float *)to + (part.begin - elements.begin),
                            (range){part.begin - i * size, part.count}, d->matrix, q->rows, q->cols,
                            sizeof(float));
    }
    return status;
}

void dequantized_free(dequantized *d)
{
    quantized_reader_close(&d->reader);
    free(d->tensors);
    free(d->matrix);
    *d = (dequantized){0};
}
