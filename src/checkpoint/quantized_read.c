/* Reading the elements of a quantized tensor, a piece at a time. */
#include "checkpoint/quantized_tensor.h"

#include <math.h>
#include <string.h>

enum { PIECE = 1 << 16, SCALE_WINDOW = 1024, E8M0_NAN = 0xff, E8M0_BIAS = 127 };

typedef struct {
    quantized_reader *reader;
    const quantized_tensor *q;
    const char *name;
    bool as_blocks;
    range window;                   /* the FP8 scales that were read last */
    float scales[2 * SCALE_WINDOW]; /* has room for them in fp64 */
} reading;

static moiety_status refuse_scale(const reading *r, moiety_error *err)
{
    return REFUSE(err, "%s: a scale of %s is NaN or infinite; download or quantize the model again",
                  r->reader->scales.path, r->name);
}

static moiety_status read_mxfp4(const reading *r, range elements, void *to, moiety_error *err)
{
    enum { GROUP_BYTES = MXFP4_GROUP / 2, MOST = PIECE / MXFP4_GROUP + 2 };
    uint8_t codes[MOST * GROUP_BYTES], scales[MOST];
    const int64_t first = elements.begin / MXFP4_GROUP;
    const int64_t groups = ceil_div(range_end(elements), MXFP4_GROUP) - first;
    moiety_status status = input_read(&r->reader->codes, r->q->codes_offset + first * GROUP_BYTES,
                                      codes, (size_t)groups * GROUP_BYTES, err);
    if (!status)
        status = input_read(&r->reader->scales, r->q->scale_bytes.begin + first, scales,
                            (size_t)groups, err);
    if (status) return status;
    if (memchr(scales, E8M0_NAN, (size_t)groups)) return refuse_scale(r, err);
    memset(codes + groups * GROUP_BYTES, 0, GROUP_BYTES); /* pads the last block */
    scales[groups] = 0;

    for (int64_t number = 0; number < groups; number += MXFP4_BLOCK / MXFP4_GROUP) {
        mxfp4_block own, *block = r->as_blocks ? (mxfp4_block *)to + number / 2 : &own;
        mxfp4_pack(block, codes + number * GROUP_BYTES, scales + number);
        if (r->as_blocks) continue;
        float values[MXFP4_BLOCK];
        const range all = {(first + number) * MXFP4_GROUP, MXFP4_BLOCK},
                    wanted = range_overlap(all, elements);
        mxfp4_to_float(values, block, MXFP4_BLOCK);
        memcpy((float *)to + (wanted.begin - elements.begin), values + (wanted.begin - all.begin),
               (size_t)wanted.count * sizeof *values);
    }
    return MOIETY_OK;
}

static moiety_status read_scales_around(reading *r, int64_t index, moiety_error *err)
{
    const quantized_tensor *q = r->q;
    const int64_t size = max_i64((int64_t)dtype_size(q->scale_type), 1);
    r->window = range_overlap((range){index - index % SCALE_WINDOW, SCALE_WINDOW},
                              (range){0, q->scale_bytes.count / size});
    const moiety_status status =
        input_read(&r->reader->scales, q->scale_bytes.begin + r->window.begin * size, r->scales,
                   (size_t)(r->window.count * size), err);
    if (status) return status;
    dtype_to_floats(r->scales, q->scale_type, r->window.count);
    for (int64_t i = r->window.count - 1; i >= 0; i--) {
        const uint8_t byte = ((const uint8_t *)r->scales)[i];
        if (q->scale_type == DTYPE_OTHER)
            r->scales[i] = byte == E8M0_NAN ? NAN : mxfp4_scale(byte - E8M0_BIAS);
        if (!isfinite(r->scales[i])) return refuse_scale(r, err);
    }
    return MOIETY_OK;
}

static bool has_nan_code(const uint8_t *codes, int64_t count)
{
    return memchr(codes, 0x7f, (size_t)count) || memchr(codes, 0xff, (size_t)count);
}

/* Stores a run of elements that share a scale, from element `at` of `to` on. */
static void store_fp8_run(const reading *r, void *to, int64_t at, const uint8_t *codes,
                          int64_t count, float scale)
{
    if (r->as_blocks) {
        for (int64_t i = 0; i < count; i += FP8_BLOCK)
            fp8_pack((char *)to + dtype_bytes(DTYPE_FP8, at + i), codes + i, scale);
        return;
    }
    float *values = (float *)to + at;
#pragma omp simd
    for (int64_t i = 0; i < count; i++) values[i] = scale * fp8_value(codes[i]);
}

static moiety_status read_fp8(reading *r, range elements, void *to, moiety_error *err)
{
    const quantized_tensor *q = r->q;
    uint8_t codes[PIECE];
    moiety_status status = input_read(&r->reader->codes, q->codes_offset + elements.begin, codes,
                                      (size_t)elements.count, err);
    if (!status && has_nan_code(codes, elements.count))
        return REFUSE(err, "%s: %s holds a NaN; download or quantize the model again",
                      r->reader->codes.path, r->name);
    const int64_t down = ceil_div(q->rows, q->block_rows),
                  across = ceil_div(q->cols, q->block_cols);
    for (int64_t done = 0, count; !status && done < elements.count; done += count) {
        const int64_t row = (elements.begin + done) / q->cols,
                      col = (elements.begin + done) % q->cols;
        const int64_t index =
            (row / q->rows * down + row % q->rows / q->block_rows) * across + col / q->block_cols;
        count = min_i64(min_i64(q->block_cols - col % q->block_cols, q->cols - col),
                        elements.count - done);
        if (index < r->window.begin || index >= range_end(r->window))
            status = read_scales_around(r, index, err);
        if (!status)
            store_fp8_run(r, to, done, codes + done, count, r->scales[index - r->window.begin]);
    }
    return status;
}

moiety_status quantized_read(quantized_reader *reader, const quantized_tensor *q, const char *name,
                             range elements, bool as_blocks, void *to, moiety_error *err)
{
    reading r = {reader, q, name, as_blocks};
    moiety_status status =
        input_switch_to(&reader->codes, reader->files->items[q->codes_file], err);
    if (!status)
        status = input_switch_to(&reader->scales, reader->files->items[q->scales_file], err);
    for (int64_t done = 0; !status && done < elements.count; done += PIECE) {
        const range next = {elements.begin + done, min_i64(PIECE, elements.count - done)};
        void *into = (char *)to + dtype_bytes(as_blocks ? q->type : DTYPE_F32, done);
        status =
            q->type == DTYPE_FP8 ? read_fp8(&r, next, into, err) : read_mxfp4(&r, next, into, err);
    }
    return status;
}

void quantized_reader_close(quantized_reader *r)
{
    input_close(&r->codes);
    input_close(&r->scales);
}
