/* Finds where the parts of a file start. Whether an offset can start a part depends only on the
 * bytes around it, so two ranks that look for the same boundary find the same one. */
#include "records/file_part.h"

#include "formats/decompress.h"
#include "formats/encoding.h"
#include "tokenizer/unicode.h"

#include <stdlib.h>

/* The margin is longer than any added token. */
enum { WINDOW = 64 << 10, MARGIN = 4 << 10 };

bool file_is_divisible(const input_file *file, data_format format)
{
    if (format_is_columnar(format) || format == FORMAT_TOKEN_IDS) return true;
    if (format != FORMAT_TEXT && format != FORMAT_JSON_LINES) return false;
    decompressor d;
    char start[64];
    /* The start of a compressed file, or of UTF-16, is not valid UTF-8 or has zero bytes. */
    const bool is_utf8 = !decompressor_open(&d, file->path, NULL) && d.format == COMPRESSION_NONE &&
                         !input_read(file, 0, start, sizeof start, NULL) &&
                         utf8_valid_size(start, sizeof start) > sizeof start - 4 &&
                         !memchr(start, 0, sizeof start);
    decompressor_close(&d);
    return is_utf8;
}

chunk_boundary find_text_boundary(const text_encoder *e, text_span text, size_t from)
{
    const text_codec *c = e->codec;
    for (;;) {
        const chunk_boundary boundary =
            find_chunk_boundary(&c->preprocessing, &c->model, e->thread_scratch[0]->matcher,
                                text.bytes, text.size, from);
        if (!ends_with_suffix_token(e, (text_span){text.bytes, boundary.offset})) return boundary;
        from = (size_t)(skip_white_space(text.bytes + boundary.offset, text.bytes + text.size) -
                        text.bytes) +
               1;
    }
}

/* The window holds stored bytes, in which CRLF has not become LF. So a boundary is taken only if
 * neither a CR nor other white space comes before it, and no CR comes after it. */
static chunk_boundary find_in_stored_text(const text_encoder *e, text_span window, size_t from)
{
    size_t skipped = 0;
    while (skipped < from && utf8_continues(window.bytes[skipped])) skipped++;
    const char *bytes = window.bytes + skipped;
    const text_span text = {bytes, utf8_valid_size(bytes, window.size - skipped)};
    for (size_t at = from - skipped; at > 0;) {
        chunk_boundary boundary = find_text_boundary(e, text, at);
        if (!boundary.offset) break;
        at = boundary.offset + 1;
        if (is_white_space(utf8_before(bytes + boundary.offset)) || bytes[boundary.offset] == '\r')
            continue;
        boundary.offset += skipped;
        return boundary;
    }
    return (chunk_boundary){0};
}

static chunk_boundary find_in_window(const record_encoder *e, data_format format, text_span window,
                                     size_t from)
{
    if (format == FORMAT_TEXT) return find_in_stored_text(e->text, window, from);
    const char *newline = memchr(window.bytes + from, '\n', window.size - from);
    return (chunk_boundary){newline ? (size_t)(newline - window.bytes) + 1 : 0};
}

/* Finds the first boundary from an equal share of the file on. It is the file's end if there is no
 * other. */
static moiety_status find_start(chunk_boundary *start, const record_encoder *e,
                                const input_file *file, const file_part *part, int index,
                                moiety_error *err)
{
    *start = (chunk_boundary){index ? (size_t)file->size : 0};
    if (index == 0 || index == part->count) return MOIETY_OK;
    char *bytes = malloc(WINDOW + 2 * MARGIN);
    moiety_status status = bytes ? MOIETY_OK : FAIL_MEMORY(err);
    for (int64_t at = range_part(file->size, part->count, index).begin; !status && at < file->size;
         at += WINDOW) {
        const range window =
            range_overlap((range){at - MARGIN, WINDOW + 2 * MARGIN}, (range){0, file->size});
        status = input_read(file, window.begin, bytes, (size_t)window.count, err);
        if (status) break;
        const chunk_boundary found = find_in_window(
            e, part->format, (text_span){bytes, (size_t)window.count}, (size_t)(at - window.begin));
        if (!found.offset) continue;
        *start = (chunk_boundary){(size_t)window.begin + found.offset, found.continued_steps};
        break;
    }
    free(bytes);
    return status;
}

moiety_status file_part_find(file_part *part, const record_encoder *e, const input_file *file,
                             data_format format, int index, int count, moiety_error *err)
{
    *part = (file_part){.path = file->path,
                        .format = format,
                        .index = index,
                        .count = count,
                        .bytes = {0, file->size},
                        .is_first = index == 0,
                        .is_last = index == count - 1,
                        .line = 1};
    moiety_status status = format == FORMAT_TEXT ? record_encoder_require_text(e, err) : MOIETY_OK;
    if (status) error_prefix(err, "%s", file->path);
    if (status || count == 1 || format_is_columnar(format)) return status;
    chunk_boundary start, end;
    if (format == FORMAT_TEXT) status = encoder_reserve_scratch(e->text, 1, err);
    if (!status) status = find_start(&start, e, file, part, index, err);
    if (!status) status = find_start(&end, e, file, part, index + 1, err);
    if (status) return status;
    part->bytes = (range){(int64_t)start.offset, max_i64((int64_t)(end.offset - start.offset), 0)};
    part->continued_steps = start.continued_steps;
    part->is_last = part->bytes.count && range_end(part->bytes) == file->size;
    return MOIETY_OK;
}

moiety_status file_part_count_lines(file_part *part, const input_file *file, moiety_error *err)
{
    char *bytes = malloc(WINDOW);
    moiety_status status = bytes ? MOIETY_OK : FAIL_MEMORY(err);
    part->line = 1;
    for (int64_t at = 0; !status && at < part->bytes.begin; at += WINDOW) {
        const size_t size = (size_t)min_i64(WINDOW, part->bytes.begin - at);
        status = input_read(file, at, bytes, size, err);
        if (!status) part->line += count_newlines(bytes, size);
    }
    free(bytes);
    return status;
}
