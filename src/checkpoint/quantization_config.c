/* Reading a folder's quantization_config, and refusing the methods that moiety does not read. */
#include "checkpoint/quantization_config.h"

#include "checkpoint/parts.h"

#include <string.h>

enum { DEFAULT_BLOCK_SIZE = 128 };

static void read_block_size(quantization_config *config, const json_object *keys)
{
    const json_object *size = json_object_object_get(keys, "weight_block_size");
    config->block_size = json_quote(size);
    config->block_rows = json_as_int(json_item(size, 0));
    config->block_cols = json_as_int(json_item(size, 1));
    if (!json_has(keys, "weight_block_size")) {
        config->block_rows = config->block_cols = DEFAULT_BLOCK_SIZE;
        config->block_size = (json_excerpt){"[128, 128] by default"};
    } else if (size &&
               (json_item_count(size) != 2 || config->block_rows < 1 || config->block_cols < 1)) {
        config->block_rows = config->block_cols = -1;
    }
}

moiety_status quantization_config_read(quantization_config *config, const char *folder,
                                       moiety_error *err)
{
    *config = (quantization_config){.path = path_join(folder, "config.json")};
    json_object *all;
    const moiety_status status = json_read_object(&all, config->path.text, SHORT_JSON, NULL);
    const json_object *keys = json_object_object_get(all, "quantization_config");
    if (!keys)
        keys = json_object_object_get(json_object_object_get(all, "text_config"),
                                      "quantization_config");
    const char *method = json_as_string(json_object_object_get(keys, "quant_method"));
    config->is_present = keys != NULL;
    config->method = json_quote_key(keys, "quant_method");
    if (method && strcmp(method, "mxfp4") == 0) config->type = DTYPE_MXFP4;
    if (method && strcmp(method, "fp8") == 0) config->type = DTYPE_FP8;
    read_block_size(config, keys);
    json_object_put(all);
    return status == MOIETY_NO_MEMORY ? FAIL_MEMORY(err) : MOIETY_OK;
}

/* Buffers of positions and masks are I64 or BOOL, which no method uses for codes. */
static bool may_hold_codes(const stored_tensor *t)
{
    return t->type == DTYPE_OTHER && strcmp(t->type_name, "I64") != 0 &&
           strcmp(t->type_name, "BOOL") != 0;
}

moiety_status refuse_other_quantization(const quantization_config *config, const listing *tensors,
                                        moiety_error *err)
{
    for (int64_t i = 0; config->is_present && config->type == DTYPE_F32 && i < tensors->count;
         i++) {
        const stored_tensor *t = &tensors->tensors[i].stored;
        if (may_hold_codes(t))
            return REFUSE(
                err,
                "%s: quantization_config.quant_method is %s, and %s is %s; moiety reads only "
                "mxfp4 and fp8, so use the model's unquantized weights, with "
                "model.quantize or --quantize if they do not fit",
                config->path.text, config->method.text, t->name, t->type_name);
    }
    return MOIETY_OK;
}

moiety_status folder_quantization(dtype *type, const shared_headers *headers, const char *folder,
                                  moiety_error *err)
{
    quantization_config config;
    moiety_status status = quantization_config_read(&config, folder, err);
    *type = config.type;
    if (status || !config.is_present || config.type != DTYPE_F32) return status;
    listing tensors;
    status = listing_open_shared(&tensors, headers, folder, part_stem(PART_WEIGHTS, false), NULL);
    if (!status)
        status = refuse_other_quantization(&config, &tensors, err);
    else /* The reader reports files that cannot be listed. */
        status = status == MOIETY_NO_MEMORY ? FAIL_MEMORY(err) : MOIETY_OK;
    listing_free(&tensors);
    return status;
}
