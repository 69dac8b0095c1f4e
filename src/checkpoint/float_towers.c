/* Dequantizing a wrapper's towers into memory. */
#include "checkpoint/float_towers.h"

#include "checkpoint/quantized_tensor.h"
#include "model/wrapper.h"

#include <stdlib.h>
#include <string.h>

static bool is_in_tower(const stored_tensor *t, const char *prefixes)
{
    return name_has_prefix(t->name, prefixes) && !name_has_prefix(t->name, PREDICTION_PREFIX);
}

static bool is_fp8_in_tower(const stored_tensor *t, const char *prefixes)
{
    return is_in_tower(t, prefixes) && strcmp(t->type_name, "F8_E4M3") == 0;
}

/* Appends the values of `codes` to `floats`, and describes them in `*out`. */
static moiety_status append_values(listed_tensor *out, byte_buffer *floats, const listing *l,
                                   const listed_tensor *codes, const quantization_config *config,
                                   moiety_error *err)
{
    quantized_tensor q;
    stored_tensor values;
    stored_name name;
    moiety_status status = quantized_tensor_open(&q, &values, &name, l, codes, config, err);
    if (status) return status;
    *out = (listed_tensor){stored_tensor_make(codes->stored.name, DTYPE_F32, values.shape),
                           l->files.count};
    out->stored.offset = (int64_t)floats->size;
    quantized_reader reader = {&l->files};
    status = quantized_read(&reader, &q, name.text, (range){0, codes->stored.bytes}, false,
                            floats->bytes + floats->size, err);
    floats->size += (size_t)out->stored.bytes;
    quantized_reader_close(&reader);
    return status;
}

moiety_status dequantize_towers(listing *l, byte_buffer *floats, const char *folder,
                                const char *prefixes, moiety_error *err)
{
    if (l->count == 0) return MOIETY_OK;
    const listed_tensor *end = l->tensors + l->count;
    size_t elements = 0;
    for (const listed_tensor *t = l->tensors; t < end; t++)
        elements += is_fp8_in_tower(&t->stored, prefixes) ? (size_t)t->stored.bytes : 0;
    if (!elements) return MOIETY_OK;
    quantization_config config;
    moiety_status status = quantization_config_read(&config, folder, err);
    if (status || config.type != DTYPE_FP8) return status;

    listed_tensor *tensors = calloc((size_t)l->count, sizeof *tensors);
    const bool has_room = tensors && buffer_reserve(floats, elements * sizeof(float));
    status = has_room ? MOIETY_OK : FAIL_MEMORY(err);
    int64_t count = 0;
    for (const listed_tensor *t = l->tensors; !status && t < end; t++) {
        if (is_fp8_in_tower(&t->stored, prefixes))
            status = append_values(&tensors[count++], floats, l, t, &config, err);
        else if (!is_in_tower(&t->stored, prefixes) || !holds_scales(l, &t->stored))
            tensors[count++] = *t;
    }
    if (!status) status = text_list_add(&l->files, err, "the dequantized towers of %s", folder);
    free(status ? tensors : l->tensors);
    if (status) return status;
    l->tensors = tensors;
    l->count = count;
    return MOIETY_OK;
}
