/* Deciding how a data file is read, from its name and its first bytes. */
#include "formats/data_format.h"

#include "base/text.h"
#include "formats/binary_file.h"
#include "formats/decompress.h"
#include "formats/encoding.h"
#include "formats/json.h"
#include "formats/token_file.h"

#include <ctype.h>

/* More than SAMPLE_BYTES are read only to get past leading white space. */
enum { SAMPLE_BYTES = 4096, MAX_SAMPLE_BYTES = 1 << 20 };

bool data_format_named(data_format *format, const char *path)
{
    static const struct {
        const char *extension;
        data_format format;
    } names[] = {
        {".txt", FORMAT_TEXT},         {".text", FORMAT_TEXT},         {".md", FORMAT_TEXT},
        {".jsonl", FORMAT_JSON_LINES}, {".ndjson", FORMAT_JSON_LINES}, {".json", FORMAT_JSON_LINES},
        {".csv", FORMAT_CSV},          {".tsv", FORMAT_TSV},           {".parquet", FORMAT_PARQUET},
        {".arrow", FORMAT_ARROW},      {".feather", FORMAT_ARROW},     {".npy", FORMAT_TOKEN_IDS},
        {".bin", FORMAT_TOKEN_IDS}};
    const file_path name = without_compression_suffix(path);
    *format = FORMAT_TEXT;
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        if (!text_ends_with(name.text, names[i].extension)) continue;
        *format = names[i].format;
        return true;
    }
    return false;
}

typedef struct {
    decompressor source;
    byte_buffer start;
    file_sample sample;
} sampled_file;

static moiety_status read_more(sampled_file *f, size_t size, moiety_error *err)
{
    const moiety_status status = decompressor_read(&f->source, size, &f->start, err);
    f->sample.start = f->start.bytes ? f->start.bytes : "";
    f->sample.size = f->start.size;
    return status;
}

/* Raw ids can start like gzip's magic, so a file that is `stored` is not decompressed. */
static moiety_status sample_file(sampled_file *f, const char *path, bool stored, moiety_error *err)
{
    *f = (sampled_file){.sample.path = path};
    const input_file *file = &f->source.file;
    moiety_status status =
        stored ? input_open(&f->source.file, path, err) : decompressor_open(&f->source, path, err);
    if (!status) status = read_more(f, SAMPLE_BYTES, err);
    if (status) return status;
    const int64_t size = min_i64(file->size, sizeof f->sample.end);
    return input_read(file, file->size - size, f->sample.end + sizeof f->sample.end - size,
                      (size_t)size, err);
}

static const char *skip_blanks(const char *at, const char *end)
{
    while (at < end && isspace((unsigned char)*at)) at++;
    return at;
}

/* Decodes the sample, without its leading white space. Invalid text ends the result early, and is
 * left for the file's reader to report. */
static moiety_status decode_start(byte_buffer *text, bool *is_whole, sampled_file *f,
                                  moiety_error *err)
{
    for (;;) {
        size_t used;
        text->size = 0;
        const moiety_status invalid = transcode_chunk(&(transcoder){""}, f->sample.start,
                                                      f->sample.size, false, text, &used, NULL);
        if (text->size)
            buffer_drop(text,
                        (size_t)(skip_blanks(text->bytes, text->bytes + text->size) - text->bytes));
        *is_whole = f->source.ended && !invalid;
        if (invalid || f->source.ended || text->size >= SAMPLE_BYTES / 2 ||
            f->sample.size >= MAX_SAMPLE_BYTES)
            return buffer_status(text, err);
        const moiety_status status = read_more(f, f->sample.size, err);
        if (status) return status;
    }
}

/* Returns whether the text starts with an object's first key, perhaps inside an array. */
static bool starts_like_records(const char *at, const char *end)
{
    if (at < end && *at == '[') at = skip_blanks(at + 1, end);
    if (at == end || *at != '{') return false;
    at = skip_blanks(at + 1, end);
    return at < end && *at == '"';
}

/* Recognizes JSON Lines and an array of objects by their content. The first value must be valid as
 * far as the text goes, and only another line of its kind may follow it. */
static moiety_status find_records(data_format *format, const byte_buffer *text, bool is_whole,
                                  moiety_error *err)
{
    enum { MAX_DEPTH = 256 };
    const char *start = text->bytes, *end = start + text->size;
    if (!starts_like_records(start, end)) return MOIETY_OK;
    json_tokener *parser = json_tokener_new_ex(MAX_DEPTH);
    if (!parser) return FAIL_MEMORY(err);
    json_tokener_set_flags(parser, JSON_TOKENER_STRICT | JSON_TOKENER_ALLOW_TRAILING_CHARS);
    json_object_put(json_tokener_parse_ex(parser, start, (int)text->size));
    const enum json_tokener_error outcome = json_tokener_get_error(parser);
    const char *value_end = start + json_tokener_get_parse_end(parser);
    json_tokener_free(parser);
    if (outcome != json_tokener_success && (outcome != json_tokener_continue || is_whole))
        return MOIETY_OK;

    while (isspace((unsigned char)value_end[-1])) value_end--;
    const char *next = skip_blanks(value_end, end);
    const bool is_one_line = !memchr(start, '\n', (size_t)(value_end - start));
    if (*start == '[' && next == end)
        *format = FORMAT_JSON_ARRAY;
    else if (is_one_line &&
             (end - next < 8 ? next == end || *next == *start : starts_like_records(next, end)))
        *format = FORMAT_JSON_LINES;
    return MOIETY_OK;
}

static moiety_status find_json_format(data_format *format, sampled_file *f, moiety_error *err)
{
    byte_buffer text = {0};
    bool is_whole;
    moiety_status status = decode_start(&text, &is_whole, f, err);
    if (!status && text.size && *format == FORMAT_TEXT)
        status = find_records(format, &text, is_whole, err);
    else if (!status && text.size && text.bytes[0] == '[')
        *format = FORMAT_JSON_ARRAY;
    buffer_free(&text);
    return status;
}

/* An Arrow stream has no magic. It starts with a marker, the padded size of its schema, and an
 * offset into the schema. */
static bool starts_like_arrow_stream(const file_sample *s)
{
    uint32_t words[3];
    if (s->size < sizeof words) return false;
    memcpy(words, s->start, sizeof words);
    return words[0] == UINT32_MAX && words[1] % 8 == 0 && words[2] < words[1] && words[2] < 256;
}

/* Returns the format that the file's magic shows, or FORMAT_TEXT. Raw ids can start with any short
 * magic, so with `may_be_ids` the end of the file must agree. */
static data_format format_by_magic(const file_sample *s, bool may_be_ids)
{
    if (STARTS_WITH(s, NPY_MAGIC)) return FORMAT_TOKEN_IDS;
    /* Parquet's magic is followed by a Thrift structure, whose first field is an integer. */
    if (STARTS_WITH(s, "PAR1\x15") && (!may_be_ids || ENDS_WITH(s, "PAR1"))) return FORMAT_PARQUET;
    if (STARTS_WITH(s, "ARROW1\0\0")) return FORMAT_ARROW;
    if (starts_like_arrow_stream(s) && (!may_be_ids || ENDS_WITH(s, "\xff\xff\xff\xff\0\0\0\0")))
        return FORMAT_ARROW;
    return FORMAT_TEXT;
}

static moiety_status refuse_compressed(const char *path, data_format format, moiety_error *err)
{
    return REFUSE(err, "%s holds %s, which cannot be read compressed; decompress it", path,
                  format == FORMAT_TOKEN_IDS ? "token ids"
                  : format == FORMAT_PARQUET ? "a Parquet table"
                                             : "an Arrow table");
}

static moiety_status refuse_index(const char *path, moiety_error *err)
{
    return REFUSE(
        err,
        "%s is the index of a Megatron dataset; name the .bin beside it, and the index is "
        "read too",
        path);
}

/* `*format` is what the name says when this is called. */
static moiety_status find_format(data_format *format, sampled_file *f, bool allows_binary,
                                 moiety_error *err)
{
    const file_sample *s = &f->sample;
    const bool may_be_ids = *format == FORMAT_TOKEN_IDS;
    const bool is_compressed = f->source.format != COMPRESSION_NONE;
    const data_format shown = format_by_magic(s, may_be_ids);
    if (shown != FORMAT_TEXT) {
        *format = shown;
        return is_compressed ? refuse_compressed(s->path, shown, err) : MOIETY_OK;
    }
    if (STARTS_WITH(s, MEGATRON_INDEX_MAGIC)) return refuse_index(s->path, err);
    const bool takes_any_bytes = allows_binary && *format == FORMAT_TEXT;
    moiety_status status = refuse_binary_name(s->path, err);
    if (!status && !takes_any_bytes) status = refuse_known_binary(s, may_be_ids, err);
    if (status) return status;
    if (may_be_ids || *format == FORMAT_PARQUET || *format == FORMAT_ARROW)
        return is_compressed ? refuse_compressed(s->path, *format, err) : MOIETY_OK;
    /* The reader of records can name the line of a fault. */
    const bool is_json = *format == FORMAT_JSON_LINES && STARTS_WITH(s, "{\"");
    if (!takes_any_bytes && !is_json && (status = refuse_unknown_binary(s, err))) return status;
    return *format == FORMAT_CSV || *format == FORMAT_TSV ? MOIETY_OK
                                                          : find_json_format(format, f, err);
}

moiety_status data_format_of(data_format *format, const char *path, bool allows_binary,
                             moiety_error *err)
{
    data_format_named(format, path);
    const bool is_stored =
        *format == FORMAT_TOKEN_IDS && strcmp(without_compression_suffix(path).text, path) == 0;
    sampled_file f;
    moiety_status status = sample_file(&f, path, is_stored, err);
    if (!status) status = find_format(format, &f, allows_binary, err);
    decompressor_close(&f.source);
    buffer_free(&f.start);
    return status;
}
