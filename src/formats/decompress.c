/* Reads a file sequentially, through zlib's or zstd's streaming decompressor.
 *
 * gzread and libarchive would hide corruption: both treat a member with a corrupt header as the end
 * of the file. libarchive also verifies no CRC, and refuses the windows of `zstd --long`. */
#include "formats/decompress.h"

#include "base/integer.h"
#include "base/machine.h"
#include "base/text.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <zlib.h>
#include <zstd.h>
#include <zstd_errors.h>

enum { INPUT_CHUNK_BYTES = 16 << 10 };

/* To stop decompression bombs, a file may expand to BASE_BYTES plus MAX_RATIO times its size. */
enum { BASE_BYTES = 256 << 20, MAX_RATIO = 200 };

#define COPY_AGAIN "; copy or download it again"
#define TRUNCATED "%s is truncated: its compressed data stops early" COPY_AGAIN
#define CORRUPT "%s is corrupt (%s)" COPY_AGAIN

file_path without_compression_suffix(const char *path)
{
    static const char *const suffixes[] = {".gz", ".gzip", ".zst", ".zstd"};
    size_t length = strlen(path);
    for (size_t i = 0; i < COUNT_OF(suffixes); i++) {
        if (text_ends_with(path, suffixes[i])) length -= strlen(suffixes[i]);
    }
    file_path name;
    snprintf(name.text, sizeof name.text, "%.*s", (int)length, path);
    return name;
}

moiety_status decompressor_open(decompressor *d, const char *path, moiety_error *err)
{
    *d = (decompressor){0};
    uint32_t magic = 0;
    moiety_status status = input_open(&d->file, path, err);
    if (!status)
        status = input_read(&d->file, 0, &magic, (size_t)min_i64(d->file.size, sizeof magic), err);
    if (status) return status;
    if (d->file.size < (int64_t)sizeof magic &&
        strcmp(without_compression_suffix(path).text, path) != 0)
        return REFUSE(err, TRUNCATED, path);
    if ((magic & 0xffffff) == 0x088b1f) {
        d->format = COMPRESSION_GZIP;
        d->stream = calloc(1, sizeof(z_stream));
        if (!d->stream || inflateInit2(d->stream, 16 + MAX_WBITS)) return FAIL_MEMORY(err);
    } else if (magic == ZSTD_MAGICNUMBER ||
               (magic & ZSTD_MAGIC_SKIPPABLE_MASK) == ZSTD_MAGIC_SKIPPABLE_START) {
        d->format = COMPRESSION_ZSTD;
        if (!(d->stream = ZSTD_createDCtx())) return FAIL_MEMORY(err);
        /* The window may take half of the free memory, from 8 MiB up to zstd's 2 GiB. */
        const int64_t bits = clamp_i64(ilogb(machine_free_memory() / 2), 23, 31);
        ZSTD_DCtx_setParameter(d->stream, ZSTD_d_windowLogMax, (int)bits);
    }
    return MOIETY_OK;
}

static moiety_status read_file_bytes(decompressor *d, size_t size, byte_buffer *out,
                                     moiety_error *err)
{
    size = (size_t)min_i64((int64_t)size, d->file.size - d->offset);
    if (!buffer_reserve(out, size)) return FAIL_MEMORY(err);
    const moiety_status status = input_read(&d->file, d->offset, out->bytes + out->size, size, err);
    d->offset += (int64_t)size;
    out->size += size;
    return status;
}

/* step_gzip and step_zstd call the library once, and advance `pos` in both buffers. */
static moiety_status step_gzip(decompressor *d, ZSTD_outBuffer *to, ZSTD_inBuffer *from,
                               moiety_error *err)
{
    /* As in gzip itself, zeros may pad a member. */
    while (d->between_frames && from->pos < from->size && !d->input.bytes[from->pos]) from->pos++;
    if (from->pos > 0) return MOIETY_OK;
    z_stream *z = d->stream;
    z->next_in = (Bytef *)from->src;
    z->avail_in = (uInt)from->size;
    z->next_out = to->dst;
    z->avail_out = (uInt)to->size;
    const int result = inflate(z, Z_NO_FLUSH);
    from->pos = from->size - z->avail_in;
    to->pos = to->size - z->avail_out;
    d->between_frames = result == Z_STREAM_END;
    if (d->between_frames) inflateReset(z);
    if (result == Z_OK || result == Z_STREAM_END || result == Z_BUF_ERROR) return MOIETY_OK;
    if (result == Z_MEM_ERROR) return FAIL_MEMORY(err);
    return REFUSE(err, CORRUPT, d->file.path, z->msg ? z->msg : zError(result));
}

static moiety_status step_zstd(decompressor *d, ZSTD_outBuffer *to, ZSTD_inBuffer *from,
                               moiety_error *err)
{
    const size_t result = ZSTD_decompressStream(d->stream, to, from);
    d->between_frames = result == 0;
    switch (ZSTD_getErrorCode(result)) {
    case ZSTD_error_no_error: return MOIETY_OK;
    case ZSTD_error_memory_allocation: return FAIL_MEMORY(err);
    case ZSTD_error_frameParameter_windowTooLarge:
        return REFUSE(err,
                      "%s needs a window above the limit of 2 GiB or half of the free memory; "
                      "decompress it, or compress it without --long",
                      d->file.path);
    default: return REFUSE(err, CORRUPT, d->file.path, ZSTD_getErrorName(result));
    }
}

moiety_status decompressor_read(decompressor *d, size_t size, byte_buffer *out, moiety_error *err)
{
    moiety_status status = MOIETY_OK;
    if (d->format == COMPRESSION_NONE) {
        status = read_file_bytes(d, size, out, err);
        d->ended = d->offset == d->file.size;
        return status;
    }
    if (!buffer_reserve(out, size)) return FAIL_MEMORY(err);
    for (const size_t goal = out->size + size; !status && out->size < goal;) {
        if (d->input.size == 0) status = read_file_bytes(d, INPUT_CHUNK_BYTES, &d->input, err);
        d->ended = d->input.size == 0 && d->between_frames;
        if (status || d->ended) break;
        ZSTD_inBuffer from = {d->input.bytes, d->input.size};
        ZSTD_outBuffer to = {out->bytes + out->size, goal - out->size};
        status = (d->format == COMPRESSION_GZIP ? step_gzip : step_zstd)(d, &to, &from, err);
        buffer_drop(&d->input, from.pos);
        out->size += to.pos;
        d->decompressed += (int64_t)to.pos;
        if (!status && from.size + to.pos == 0 && !d->between_frames)
            status = REFUSE(err, TRUNCATED, d->file.path);
        if (!status && d->decompressed > BASE_BYTES + MAX_RATIO * d->offset)
            status =
                REFUSE(err,
                       "%s decompresses to more than the limit of %d MiB and %d times its size; "
                       "if it is the right file, decompress it first",
                       d->file.path, BASE_BYTES >> 20, MAX_RATIO);
    }
    return status;
}

void decompressor_close(decompressor *d)
{
    if (d->format == COMPRESSION_ZSTD) ZSTD_freeDCtx(d->stream);
    if (d->format == COMPRESSION_GZIP) {
        inflateEnd(d->stream);
        free(d->stream);
    }
    buffer_free(&d->input);
    input_close(&d->file);
    *d = (decompressor){0};
}
