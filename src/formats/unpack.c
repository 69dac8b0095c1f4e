/* Reading a file from start to end, through zlib or zstd if it needs them. */
#include "formats/unpack.h"

#include "base/integer.h"
#include "base/machine.h"
#include "base/text.h"

#include <stdio.h>
#include <stdlib.h>
#include <zlib.h>
#include <zstd.h>
#include <zstd_errors.h>

enum { PACKED_PIECE = 64 << 10 };

/* A file may unpack to the first, and beyond that to the second times its size. */
enum { FREELY_UNPACKED = 256 << 20, MAX_RATIO = 200 };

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

static moiety_status refuse_truncated(const unpacker *u, moiety_error *err)
{
    return REFUSE(err,
                  "%s is truncated: its compressed data stops early; copy or download it again",
                  u->file.path);
}

static moiety_status refuse_corrupt(const unpacker *u, const char *cause, moiety_error *err)
{
    return REFUSE(err, "%s is corrupt (%s); copy or download it again", u->file.path, cause);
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
        return refuse_truncated(u, err);
    if ((magic & 0xffffff) == 0x088b1f) u->packing = PACKING_GZIP;
    if (magic == ZSTD_MAGICNUMBER ||
        (magic & ZSTD_MAGIC_SKIPPABLE_MASK) == ZSTD_MAGIC_SKIPPABLE_START)
        u->packing = PACKING_ZSTD;
    return MOIETY_OK;
}

static moiety_status start_stream(unpacker *u, moiety_error *err)
{
    enum { GZIP_ONLY = 16 + MAX_WBITS, USUAL_WINDOW_BITS = 23 };
    if (u->packing == PACKING_GZIP) {
        u->stream = calloc(1, sizeof(z_stream));
        return u->stream && inflateInit2(u->stream, GZIP_ONLY) == Z_OK ? MOIETY_OK
                                                                       : FAIL_MEMORY(err);
    }
    u->stream = ZSTD_createDCtx();
    if (!u->stream) return FAIL_MEMORY(err);
    /* Corpora are often packed with `zstd --long`, which the default limit refuses. */
    const ZSTD_bounds bounds = ZSTD_dParam_getBounds(ZSTD_d_windowLogMax);
    const double room = machine_free_memory() / 2;
    u->window_bits = bounds.upperBound;
    while (u->window_bits > USUAL_WINDOW_BITS && (double)((int64_t)1 << u->window_bits) > room)
        u->window_bits--;
    ZSTD_DCtx_setParameter(u->stream, ZSTD_d_windowLogMax, u->window_bits);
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

/* Each unpacks what it can, until `out` has the size `goal`. */
static moiety_status step_gzip(unpacker *u, byte_buffer *out, size_t goal, moiety_error *err)
{
    /* As in gzip, zeros may pad a member. */
    if (u->between_frames && u->packed.bytes[u->packed_used] == 0) {
        u->packed_used++;
        return MOIETY_OK;
    }
    z_stream *z = u->stream;
    z->next_in = (Bytef *)u->packed.bytes + u->packed_used;
    z->avail_in = (uInt)(u->packed.size - u->packed_used);
    z->next_out = (Bytef *)out->bytes + out->size;
    z->avail_out = (uInt)(goal - out->size);
    const int outcome = inflate(z, Z_NO_FLUSH);
    u->packed_used = u->packed.size - z->avail_in;
    out->size = goal - z->avail_out;
    u->between_frames = outcome == Z_STREAM_END;
    if (u->between_frames) inflateReset(z);
    if (outcome == Z_OK || outcome == Z_STREAM_END || outcome == Z_BUF_ERROR) return MOIETY_OK;
    if (outcome == Z_MEM_ERROR) return FAIL_MEMORY(err);
    return refuse_corrupt(u, z->msg ? z->msg : zError(outcome), err);
}

static moiety_status step_zstd(unpacker *u, byte_buffer *out, size_t goal, moiety_error *err)
{
    ZSTD_inBuffer from = {u->packed.bytes, u->packed.size, u->packed_used};
    ZSTD_outBuffer to = {out->bytes, goal, out->size};
    const size_t outcome = ZSTD_decompressStream(u->stream, &to, &from);
    u->packed_used = from.pos;
    out->size = to.pos;
    u->between_frames = outcome == 0;
    if (!ZSTD_isError(outcome)) return MOIETY_OK;
    if (ZSTD_getErrorCode(outcome) == ZSTD_error_memory_allocation) return FAIL_MEMORY(err);
    if (ZSTD_getErrorCode(outcome) == ZSTD_error_frameParameter_windowTooLarge)
        return REFUSE(err,
                      "%s needs a larger window than the %s that is the limit here; unpack it, "
                      "or pack it without --long",
                      u->file.path, text_bytes((double)((int64_t)1 << u->window_bits)).text);
    return refuse_corrupt(u, ZSTD_getErrorName(outcome), err);
}

static moiety_status check_ratio(const unpacker *u, moiety_error *err)
{
    if (u->unpacked <= FREELY_UNPACKED + MAX_RATIO * u->offset) return MOIETY_OK;
    return REFUSE(err,
                  "%s unpacks to more than the limit of %d MiB and %d times its size; if it is the "
                  "right file, unpack it first",
                  u->file.path, FREELY_UNPACKED >> 20, MAX_RATIO);
}

static moiety_status read_packed(unpacker *u, size_t size, byte_buffer *out, moiety_error *err)
{
    const size_t goal = out->size + size;
    moiety_status status = buffer_reserve(out, size) ? MOIETY_OK : FAIL_MEMORY(err);
    if (!status && !u->stream) status = start_stream(u, err);
    while (!status && out->size < goal) {
        if (u->packed_used == u->packed.size) {
            u->packed_used = u->packed.size = 0;
            status = read_stored(u, PACKED_PIECE, &u->packed, err);
        }
        u->ended = u->packed.size == 0 && u->between_frames;
        if (status || u->ended) break;
        const size_t before = out->size;
        status = (u->packing == PACKING_GZIP ? step_gzip : step_zstd)(u, out, goal, err);
        u->unpacked += (int64_t)(out->size - before);
        if (!status) status = check_ratio(u, err);
        if (!status && u->packed.size == 0 && out->size == before && !u->between_frames)
            status = refuse_truncated(u, err);
    }
    return status;
}

moiety_status unpacker_read(unpacker *u, size_t size, byte_buffer *out, moiety_error *err)
{
    if (u->packing != PACKING_NONE) return read_packed(u, size, out, err);
    const moiety_status status = read_stored(u, size, out, err);
    u->ended = u->offset == u->file.size;
    return status;
}

void unpacker_close(unpacker *u)
{
    if (u->packing == PACKING_ZSTD) ZSTD_freeDCtx(u->stream);
    if (u->packing == PACKING_GZIP && u->stream) {
        inflateEnd(u->stream);
        free(u->stream);
    }
    buffer_free(&u->packed);
    input_close(&u->file);
    *u = (unpacker){0};
}
