/* Reads a text or JSON Lines file, whose name gives its format, and normalizes its line ends. */
#include "formats/text_file.h"

#include "base/folder.h"
#include "base/integer.h"
#include "formats/npy.h"

enum { CHUNK_BYTES = 64 << 10 };

/* Files with these extensions are binary, and would otherwise be tokenized as text. */
static const char *const binary_extensions[] = {
    ".bz2", ".xz", ".zip", ".tar", ".tgz", ".parquet", ".arrow", ".npz", ".safetensors", ".pt"};

static moiety_status refuse_token_ids(const char *path, moiety_error *err)
{
    return REFUSE(err,
                  "%s holds token ids rather than text; decompress it if needed, and name it "
                  "directly in data.train",
                  path);
}

static bool has_json_lines_suffix(const char *name)
{
    return text_ends_with(name, ".jsonl") || text_ends_with(name, ".ndjson");
}

bool is_json_lines_path(const char *path)
{
    const file_path name = without_compression_suffix(path);
    return has_json_lines_suffix(name.text) || text_ends_with(name.text, ".json");
}

moiety_status text_file_open(text_file *f, const char *path, bool raw, moiety_error *err)
{
    *f = (text_file){0};
    moiety_status status = decompressor_open(&f->source, path, err);
    if (status) return status;
    const file_path name = without_compression_suffix(path);
    for (size_t i = 0; i < COUNT_OF(binary_extensions); i++) {
        if (text_ends_with(name.text, binary_extensions[i]))
            return REFUSE(
                err,
                "%s: this version does not read %s files; give plain text, JSON Lines, or "
                "token ids in a .npy file",
                path, binary_extensions[i]);
    }
    if (text_ends_with(name.text, ".npy") || text_ends_with(name.text, ".bin"))
        return refuse_token_ids(path, err);
    f->records = is_json_lines_path(path);
    f->raw = raw && !f->records;
    f->transcoder.name = f->source.file.path;
    return MOIETY_OK;
}

static moiety_status read_bytes(text_file *f, byte_buffer *out, moiety_error *err)
{
    const bool first = f->source.offset == 0;
    const size_t start = out->size;
    const moiety_status status = decompressor_read(&f->source, CHUNK_BYTES, out, err);
    if (!status && first && out->size - start >= NPY_MAGIC_SIZE &&
        memcmp(out->bytes + start, NPY_MAGIC, NPY_MAGIC_SIZE) == 0)
        return refuse_token_ids(f->source.file.path, err);
    return status;
}

/* Moves the decoded text to `out`, replacing each CRLF by LF. A final CR is held back until the
 * next chunk shows what follows it. No JSON string holds a CR, so in JSON Lines a lone CR ends a
 * line too. */
static void normalize_line_ends(text_file *f, byte_buffer *out)
{
    const char *at = f->decoded.bytes, *end = at + f->decoded.size;
    if (!f->source.ended && at < end && end[-1] == '\r') end--;
    for (const char *cr; (cr = memchr(at, '\r', (size_t)(end - at))); at = cr + 1) {
        buffer_add(out, at, (size_t)(cr - at));
        if (cr + 1 == end || cr[1] != '\n') buffer_add(out, f->records ? "\n" : "\r", 1);
    }
    buffer_add(out, at, (size_t)(end - at));
    buffer_drop(&f->decoded, (size_t)(end - f->decoded.bytes));
}

static moiety_status read_decoded(text_file *f, byte_buffer *out, moiety_error *err)
{
    size_t used = 0;
    moiety_status status = read_bytes(f, &f->undecoded, err);
    if (!status)
        status = transcode_chunk(&f->transcoder, f->undecoded.bytes, f->undecoded.size,
                                 f->source.ended, &f->decoded, &used, err);
    if (status) return status;
    buffer_drop(&f->undecoded, used);
    normalize_line_ends(f, out);
    return buffer_status(out, err);
}

moiety_status text_file_read(text_file *f, byte_buffer *out, moiety_error *err)
{
    const moiety_status status = (f->raw ? read_bytes : read_decoded)(f, out, err);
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
