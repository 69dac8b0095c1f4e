/* Reads a text file, and normalizes its line ends. */
#include "formats/text_file.h"

enum { CHUNK_BYTES = 64 << 10 };

moiety_status text_file_open(text_file *f, const char *path, text_mode mode, moiety_error *err)
{
    *f = (text_file){.mode = mode};
    const moiety_status status = decompressor_open(&f->source, path, err);
    f->transcoder.name = f->source.file.path;
    return status;
}

void text_file_limit(text_file *f, range bytes, int64_t line)
{
    f->source.offset = bytes.begin;
    f->source.file.size = range_end(bytes);
    f->transcoder.newlines = line - 1;
    if (bytes.begin > 0) f->transcoder.encoding = "UTF-8";
}

/* Moves the decoded text to `out`, replacing each CRLF by LF. A final CR is held back until the
 * next chunk shows what follows it. */
static void normalize_line_ends(text_file *f, byte_buffer *out)
{
    const char *at = f->decoded.bytes, *end = at + f->decoded.size;
    if (!f->source.ended && at < end && end[-1] == '\r') end--;
    for (const char *cr; (cr = memchr(at, '\r', (size_t)(end - at))); at = cr + 1) {
        buffer_add(out, at, (size_t)(cr - at));
        if (cr + 1 == end || cr[1] != '\n') buffer_add(out, f->mode == READ_LINES ? "\n" : "\r", 1);
    }
    buffer_add(out, at, (size_t)(end - at));
    buffer_drop(&f->decoded, (size_t)(end - f->decoded.bytes));
}

static moiety_status read_decoded(text_file *f, byte_buffer *out, moiety_error *err)
{
    size_t used = 0;
    moiety_status status = decompressor_read(&f->source, CHUNK_BYTES, &f->undecoded, err);
    byte_buffer *decoded = f->mode == READ_DECODED ? out : &f->decoded;
    if (!status)
        status = transcode_chunk(&f->transcoder, f->undecoded.bytes, f->undecoded.size,
                                 f->source.ended, decoded, &used, err);
    if (status) return status;
    buffer_drop(&f->undecoded, used);
    if (decoded != out) normalize_line_ends(f, out);
    return buffer_status(out, err);
}

moiety_status text_file_read(text_file *f, byte_buffer *out, moiety_error *err)
{
    const moiety_status status = f->mode == READ_BYTES
                                     ? decompressor_read(&f->source, CHUNK_BYTES, out, err)
                                     : read_decoded(f, out, err);
    f->ended = f->source.ended;
    return status;
}

void text_file_close(text_file *f)
{
    decompressor_close(&f->source);
    buffer_free(&f->undecoded);
    buffer_free(&f->decoded);
    *f = (text_file){0};
}
