/* Pairing a checkpoint's codes with their scales, and checking the shapes of both. */
#include "checkpoint/quantized_tensor.h"

#include <stdio.h>
#include <string.h>

#define BLOCKS_SUFFIX "_blocks"
#define SCALES_SUFFIX "_scales"
#define FP8_SCALES_SUFFIX "_scale_inv"

static bool has_type(const stored_tensor *t, const char *type_name)
{
    return strcmp(t->type_name, type_name) == 0;
}

static bool is_fp8(const stored_tensor *t)
{
    return has_type(t, "F8_E4M3");
}

/* `name` must end with `old`. */
static stored_name with_suffix(const char *name, const char *old, const char *suffix)
{
    stored_name out;
    snprintf(out.text, sizeof out.text, "%.*s%s", (int)(strlen(name) - strlen(old)), name, suffix);
    return out;
}

bool holds_codes(const stored_tensor *t)
{
    return is_fp8(t) || text_ends_with(t->name, BLOCKS_SUFFIX);
}

bool holds_scales(const listing *l, const stored_tensor *t)
{
    static const char *const suffixes[][2] = {{SCALES_SUFFIX, BLOCKS_SUFFIX},
                                              {FP8_SCALES_SUFFIX, ""},
                                              {".activation_scale", ".weight"},
                                              {"_activation_scale", ""}};
    for (size_t i = 0; i < COUNT_OF(suffixes); i++) {
        if (!text_ends_with(t->name, suffixes[i][0])) continue;
        const listed_tensor *codes =
            listing_find(l, with_suffix(t->name, suffixes[i][0], suffixes[i][1]).text);
        if (codes && holds_codes(&codes->stored)) return true;
    }
    return false;
}

static bool is_e8m0(const stored_tensor *t)
{
    return has_type(t, "U8") || has_type(t, "F8_E8M0");
}

static moiety_status describe_mxfp4(quantized_tensor *q, stored_tensor *values,
                                    const stored_tensor *codes, const stored_tensor *scales,
                                    moiety_error *err)
{
    const int64_t *length = codes->shape.length;
    if (!has_type(codes, "U8") || codes->shape.axes != 4 || length[3] != MXFP4_GROUP / 2 ||
        !codes->bytes)
        return REFUSE(err,
                      "%s is %s of shape %s, but MXFP4 blocks are U8 of shape [experts, outputs, "
                      "inputs / 32, 16]; download the model again",
                      codes->name, codes->type_name, shape_text(codes->shape).text);
    const shape expected = {3, {length[0], length[1], length[2]}};
    if (!is_e8m0(scales) || !shape_equal(scales->shape, expected))
        return REFUSE(
            err,
            "%s is %s of shape %s, but its blocks need U8 of shape %s; download the model again",
            scales->name, scales->type_name, shape_text(scales->shape).text,
            shape_text(expected).text);
    q->rows = length[1];
    q->cols = length[2] * MXFP4_GROUP;
    *values =
        stored_tensor_make(values->name, DTYPE_F32, (shape){3, {length[0], q->cols, q->rows}});
    values->transposed = true;
    return MOIETY_OK;
}

/* Sets the block size for matrices of `rows` rows, and returns the shape of their scales. */
static shape set_blocks(quantized_tensor *q, shape codes, int64_t rows,
                        const quantization_config *config)
{
    shape scales = codes;
    q->rows = rows;
    q->cols = codes.length[codes.axes - 1];
    q->block_rows = config->block_rows ? min_i64(config->block_rows, rows) : rows;
    q->block_cols = config->block_cols ? min_i64(config->block_cols, q->cols) : q->cols;
    scales.length[codes.axes - 2] =
        codes.length[codes.axes - 2] / rows * ceil_div(rows, q->block_rows);
    scales.length[codes.axes - 1] = ceil_div(q->cols, q->block_cols);
    return scales;
}

/* Without a block size, the axes of length 1 may be left out. */
static bool scales_match(shape found, shape expected, const quantization_config *config)
{
    return config->block_rows ? shape_equal(found, expected)
                              : shape_elements(found) == shape_elements(expected);
}

static moiety_status describe_fp8(quantized_tensor *q, stored_tensor *values,
                                  const stored_tensor *codes, const stored_tensor *scales,
                                  const quantization_config *config, moiety_error *err)
{
    const shape s = codes->shape;
    if (s.axes < 2 || s.axes > 3 || !codes->bytes)
        return REFUSE(err,
                      "%s is F8_E4M3 of shape %s, but only matrices can be FP8; use the model's "
                      "unquantized weights",
                      codes->name, shape_text(s).text);
    if (scales->type == DTYPE_OTHER && !is_e8m0(scales))
        return REFUSE(err, "%s has the dtype %s; use scales in F32, BF16, F16 or F8_E8M0",
                      scales->name, scales->type_name);
    *values = stored_tensor_make(values->name, DTYPE_F32, s);
    const int64_t rows = s.length[s.axes - 2];
    const shape expected = set_blocks(q, s, rows, config);
    if (scales_match(scales->shape, expected, config)) return MOIETY_OK;
    /* Stacked gate and up projections may have been quantized apart. */
    if (s.axes == 3 && rows % 2 == 0 &&
        scales_match(scales->shape, set_blocks(q, s, rows / 2, config), config))
        return MOIETY_OK;
    return REFUSE(
        err,
        "%s has shape %s, but weights of shape %s need %s if "
        "quantization_config.weight_block_size is %s; use the config that belongs to these weights",
        scales->name, shape_text(scales->shape).text, shape_text(s).text, shape_text(expected).text,
        config->block_size.text);
}

static moiety_status check_fp8_config(const quantization_config *config, const char *name,
                                      moiety_error *err)
{
    if (config->type != DTYPE_FP8)
        return REFUSE(
            err,
            "%s: quantization_config.quant_method is %s, but %s has the dtype F8_E4M3; use the "
            "config that belongs to these weights, or weights in F32, BF16 or F16",
            config->path.text, config->method.text, name);
    if (config->block_rows < 0)
        return REFUSE(
            err,
            "%s: quantization_config.weight_block_size is %s; use two positive integers, or null",
            config->path.text, config->block_size.text);
    return MOIETY_OK;
}

moiety_status quantized_tensor_open(quantized_tensor *q, stored_tensor *values, stored_name *name,
                                    const listing *l, const listed_tensor *codes,
                                    const quantization_config *config, moiety_error *err)
{
    const stored_tensor *t = &codes->stored;
    const bool fp8 = is_fp8(t);
    moiety_status status = fp8 ? check_fp8_config(config, t->name, err) : MOIETY_OK;
    if (status) return status;
    *name = with_suffix(t->name, fp8 ? "" : BLOCKS_SUFFIX, "");
    const stored_name scales_name =
        with_suffix(name->text, "", fp8 ? FP8_SCALES_SUFFIX : SCALES_SUFFIX);
    const listed_tensor *scales = listing_find(l, scales_name.text);
    if (!scales)
        return REFUSE(err,
                      "%s holds %s, but the model lacks its scales, %s; download the model again",
                      l->files.items[codes->file], t->name, scales_name.text);
    *q = (quantized_tensor){.type = fp8 ? DTYPE_FP8 : DTYPE_MXFP4,
                            .codes_file = codes->file,
                            .scales_file = scales->file,
                            .codes_offset = t->offset,
                            .scale_bytes = {scales->stored.offset, scales->stored.bytes},
                            .scale_type = scales->stored.type};
    values->name = name->text;
    status = fp8 ? describe_fp8(q, values, t, &scales->stored, config, err)
                 : describe_mxfp4(q, values, t, &scales->stored, err);
    if (status) error_prefix(err, "%s", l->files.items[scales->file]);
    values->type_name = dtype_name(q->type);
    return status;
}

bool quantized_fits_blocks(const quantized_tensor *q)
{
    return q->type == DTYPE_MXFP4 || (q->cols % FP8_BLOCK == 0 && q->block_cols % FP8_BLOCK == 0);
}
