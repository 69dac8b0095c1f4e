/* Reading a file from start to end, through zlib's or zstd's streaming decompressor.
 *
 * gzread and libarchive would hide damage: both take a member whose header is corrupt for the end
 * of the file. libarchive also verifies no CRC, and refuses the windows of `zstd --long`. */
#include "formats/unpack.h"

#include "base/integer.h"
#include "base/machine.h"
#include "base/text.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <zlib.h>
#include <zstd.h>
#include <zstd_errors.h>

enum { INPUT_PIECE = 16 << 10 };

/* Against decompression bombs, a file may give FREE_BYTES plus MAX_RATIO times its size. */
enum { FREE_BYTES = 256 << 20, MAX_RATIO = 200 };

#define DAMAGE_FIX "; copy or download it again"
#define TRUNCATED "%s is truncated: its compressed data stops early" DAMAGE_FIX
#define CORRUPT "%s is corrupt (%s)" DAMAGE_FIX

file_path unpacked_name(const char *path)
{
    static const char *const endings[] = {".gz", ".gzip", ".zst", ".zstd"};
    size_t length = strlen(path);
    for (size_t i = 0; i < COUNT_OF(endings); i++) {
        if (text_ends_with(path, endings[i])) length -= strlen(endings[i]);
    }
    file_path name;
    snprintf(name.text, sizeof name.text, "%.*s", (int)length, path);
    return name;
}

moiety_status unpacker_open(unpacker *u, const char *path, moiety_error *err)
{
    *u = (unpacker){0};
    uint32_t magic = 0;
    moiety_status status = input_open(&u->file, path, err);
    if (!status)
        status = input_read(&u->file, 0, &magic, (size_t)min_i64(u->file.size, sizeof magic), err);
    if (status) return status;
    if (u->file.size < (int64_t)sizeof magic && strcmp(unpacked_name(path).text, path) != 0)
        return REFUSE(err, TRUNCATED, path);
    if ((magic & 0xffffff) == 0x088b1f) {
        u->packing = PACKING_GZIP;
        u->stream = calloc(1, sizeof(z_stream));
        if (!u->stream || inflateInit2(u->stream, 16 + MAX_WBITS)) return FAIL_MEMORY(err);
    } else if (magic == ZSTD_MAGICNUMBER ||
               (magic & ZSTD_MAGIC_SKIPPABLE_MASK) == ZSTD_MAGIC_SKIPPABLE_START) {
        u->packing = PACKING_ZSTD;
        if (!(u->stream = ZSTD_createDCtx())) return FAIL_MEMORY(err);
        /* The window may take half of the free memory, from 8 MiB up to zstd's 2 GiB. */
        const int64_t bits = clamp_i64(ilogb(machine_free_memory() / 2), 23, 31);
        ZSTD_DCtx_setParameter(u->stream, ZSTD_d_windowLogMax, (int)bits);
    }
    return MOIETY_OK;
}

static moiety_status read_stored(unpacker *u, size_t size, byte_buffer *out, moiety_error *err)
{
    size = (size_t)min_i64((int64_t)size, u->file.size - u->offset);
    if (!buffer_reserve(out, size)) return FAIL_MEMORY(err);
    const moiety_status status = input_read(&u->file, u->offset, out->bytes + out->size, size, err);
    u->offset += (int64_t)size;
    out->size += size;
    return status;
}

/* Makes one call of the decompressor, which advances `pos` in both buffers. */
static moiety_status step_gzip(unpacker *u, ZSTD_outBuffer *to, ZSTD_inBuffer *from,
                               moiety_error *err)
{
    /* As in gzip itself, zeros may pad a member. */
    while (u->between_frames && from->pos < from->size && !u->input.bytes[from->pos]) from->pos++;
    if (from->pos > 0) return MOIETY_OK;
    z_stream *z = u->stream;
    z->next_in = (Bytef *)from->src;
    z->avail_in = (uInt)from->size;
    z->next_out = to->dst;
    z->avail_out = (uInt)to->size;
    const int outcome = inflate(z, Z_NO_FLUSH);
    from->pos = from->size - z->avail_in;
    to->pos = to->size - z->avail_out;
    u->between_frames = outcome == Z_STREAM_END;
    if (u->between_frames) inflateReset(z);
    if (outcome == Z_OK || outcome == Z_STREAM_END || outcome == Z_BUF_ERROR) return MOIETY_OK;
    if (outcome == Z_MEM_ERROR) return FAIL_MEMORY(err);
    return REFUSE(err, CORRUPT, u->file.path, z->msg ? z->msg : zError(outcome));
}

static moiety_status step_zstd(unpacker *u, ZSTD_outBuffer *to, ZSTD_inBuffer *from,
                               moiety_error *err)
{
    const size_t outcome = ZSTD_decompressStream(u->stream, to, from);
    u->between_frames = outcome == 0;
    switch (ZSTD_getErrorCode(outcome)) {
    case ZSTD_error_no_error: return MOIETY_OK;
    case ZSTD_error_memory_allocation: return FAIL_MEMORY(err);
    case ZSTD_error_frameParameter_windowTooLarge:
        return REFUSE(err,
                      "%s needs a window above the limit of 2 GiB or half of the free memory; "
                      "unpack it, or pack it without --long",
                      u->file.path);
    default: return REFUSE(err, CORRUPT, u->file.path, ZSTD_getErrorName(outcome));
    }
}

moiety_status unpacker_read(unpacker *u, size_t size, byte_buffer *out, moiety_error *err)
{
    moiety_status status = MOIETY_OK;
    if (u->packing == PACKING_NONE) {
        status = read_stored(u, size, out, err);
        u->ended = u->offset == u->file.size;
        return status;
    }
    if (!buffer_reserve(out, size)) return FAIL_MEMORY(err);
    for (const size_t goal = out->size + size; !status && out->size < goal;) {
        if (u->input.size == 0) status = read_stored(u, INPUT_PIECE, &u->input, err);
        u->ended = u->input.size == 0 && u->between_frames;
        if (status || u->ended) break;
        ZSTD_inBuffer from = {u->input.bytes, u->input.size};
        ZSTD_outBuffer to = {out->bytes + out->size, goal - out->size};
        status = (u->packing == PACKING_GZIP ? step_gzip : step_zstd)(u, &to, &from, err);
        buffer_drop(&u->input, from.pos);
        out->size += to.pos;
        u->unpacked += (int64_t)to.pos;
        if (!status && from.size + to.pos == 0 && !u->between_frames)
            status = REFUSE(err, TRUNCATED, u->file.path);
        if (!status && u->unpacked > FREE_BYTES + MAX_RATIO * u->offset)
            status = REFUSE(err,
                            "%s unpacks to more than the limit of %d MiB and %d times its size; "
                            "if it is the right file, unpack it first",
                            u->file.path, FREE_BYTES >> 20, MAX_RATIO);
    }
    return status;
}

void unpacker_close(unpacker *u)
{
    if (u->packing == PACKING_ZSTD) ZSTD_freeDCtx(u->stream);
    if (u->packing == PACKING_GZIP) {
        inflateEnd(u->stream);
        free(u->stream);
    }
    buffer_free(&u->input);
    input_close(&u->file);
    *u = (unpacker){0};
}
