/* Implements moiety_tokenize, which writes the token ids of text and records to a .npy file. */
#include "base/folder.h"
#include "base/hub.h"
#include "base/machine.h"
#include "base/unexpanded.h"
#include "compute/device.h"
#include "config/config.h"
#include "data/file_list.h"
#include "formats/data_paths.h"
#include "formats/npy.h"
#include "records/encode_file.h"
#include "records/part_reader.h"

#include <fcntl.h>
#include <math.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

typedef struct {
    tokenizer tokenizer;
    int64_t eos_id;
    column_map columns;
    record_encoder encoder;
    text_list paths, notes;
    file_part input; /* the whole file that is being read */
    column_set mapped;
    int threads;
    const moiety_data_options *options;
    int64_t bytes;        /* `bytes` is the total size of the inputs. */
    int64_t bytes_before; /* `bytes_before` is the size of the inputs before `input`. */
    output_file out;
    byte_buffer unwritten; /* These ids are already in the output dtype. */
    size_t id_size;
    int64_t count;
} tokenize_job;

/* Reads the EOS id that training would take from a config.json in the tokenizer's folder. For an
 * unsupported model type, it is the first eos_token_id in the model's config files. */
static moiety_status read_model_eos_id(int64_t *eos_id, const char *path_text, moiety_error *err)
{
    const file_path folder =
        path_is_folder(path_text) ? path_trimmed(path_text) : path_parent(path_text);
    if (!path_exists(path_join(folder.text, "config.json").text)) return MOIETY_OK;
    model_config config = {0};
    model_spec spec;
    moiety_status status = config_add_folder(&config, folder.text, err);
    const moiety_status describe_status =
        status ? status : config_describe(&config, &spec, NULL, NULL);
    if (!status && describe_status == MOIETY_NO_MEMORY) status = FAIL_MEMORY(err);
    const json_object *id = json_object_object_get(
        json_has(config.generation, "eos_token_id") ? config.generation : config.values,
        "eos_token_id");
    if (json_object_is_type(id, json_type_array)) id = json_item(id, 0);
    *eos_id = !describe_status                         ? first_end_id(&spec)
              : json_object_is_type(id, json_type_int) ? json_as_int(id)
                                                       : -1;
    config_free(&config);
    return status;
}

static moiety_status open_encoder(tokenize_job *t, const char *tokenizer_name, moiety_error *err)
{
    const file_path path = hub_resolve(tokenizer_name);
    const char *path_text = path.text;
    t->eos_id = -1;
    moiety_status status = column_map_parse(&t->columns, t->options->columns, err);
    if (status) error_prefix(err, "--columns");
    if (!status) status = tokenizer_read_named(&t->tokenizer, tokenizer_name, err);
    if (!status && strcmp(tokenizer_name, "bytes") != 0)
        status = read_model_eos_id(&t->eos_id, path_text, err);
    const record_rules rules = {.tokenizer = &t->tokenizer,
                                .end_ids = &t->eos_id,
                                .end_count = 1,
                                .columns = &t->columns,
                                .refuses_examples = true,
                                .columns_option = "--columns "};
    if (!status) status = record_encoder_open(&t->encoder, &rules, err);
    if (status || t->encoder.text) return status;
    return REFUSE(err, "%s: %s",
                  strcmp(path_name(path_text), "tokenizer.json") ? path_text
                                                                 : path_parent(path_text).text,
                  t->encoder.why_no_text.message);
}

static bool is_same_file(const struct stat *one, const char *path)
{
    struct stat other;
    return stat(path, &other) == 0 && one->st_dev == other.st_dev && one->st_ino == other.st_ino;
}

static moiety_status check_paths(tokenize_job *t, const char *to, const char *partial,
                                 moiety_error *err)
{
    struct stat info;
    for (size_t i = 0; i < t->paths.count; i++) {
        const char *path = t->paths.items[i];
        input_file file;
        const moiety_status status = input_open(&file, path, err);
        t->bytes += file.size;
        input_close(&file);
        if (status) return status;
        if (stat(path, &info) == 0 && (is_same_file(&info, to) || is_same_file(&info, partial)))
            return REFUSE(err, "writing %s would replace the input %s; name another output", to,
                          path);
    }
    if (stat(to, &info) == 0 && !S_ISREG(info.st_mode))
        return REFUSE(err, "%s is a folder or a device; name a .npy file to write", to);
    if (!text_ends_with(to, ".npy"))
        return REFUSE(err, "the output %s will be a NumPy file; end its name with .npy", to);
    return MOIETY_OK;
}

static moiety_status flush_ids(tokenize_job *t, moiety_error *err)
{
    const size_t size = t->unwritten.size;
    t->unwritten.size = 0;
    return output_write(&t->out, t->unwritten.bytes, size, err);
}

static moiety_status append_ids(void *user, const encoded_ids *ids, moiety_error *err)
{
    enum { WRITE_BYTES = 1 << 20 };
    tokenize_job *t = user;
    const int64_t vocab_size = encoder_vocab_size(t->encoder.text);
    for (int64_t i = 0; ids->form == FORM_IDS && i < ids->count; i++) {
        if (ids->ids[i] < vocab_size) continue;
        error_set(err,
                  "the id %d is outside the tokenizer's vocabulary of %lld; name the tokenizer "
                  "that made it",
                  ids->ids[i], (long long)vocab_size);
        prefix_with_place(err, &t->input, ids->line);
        return MOIETY_BAD_INPUT;
    }

    /* Ids are little-endian, so each 4-byte copy overwrites the previous id's high zero bytes. */
    const size_t count = (size_t)ids->count, size = t->id_size;
    if (!buffer_reserve(&t->unwritten, count * size + sizeof(int32_t))) return FAIL_MEMORY(err);
    char *to = t->unwritten.bytes + t->unwritten.size;
    for (size_t i = 0; i < count; i++) memcpy(to + i * size, &ids->ids[i], sizeof(int32_t));
    t->unwritten.size += count * size;
    t->count += ids->count;
    return t->unwritten.size < WRITE_BYTES ? MOIETY_OK : flush_ids(t, err);
}

static moiety_status report_bytes(void *user, double fraction, moiety_error *err)
{
    (void)err;
    const tokenize_job *t = user;
    const int64_t done = t->bytes_before + llround(fraction * (double)t->input.bytes.count);
    if (t->options->progress) t->options->progress(t->options->user, done, t->bytes);
    return MOIETY_OK;
}

static moiety_status append_file(tokenize_job *t, const char *path, moiety_error *err)
{
    input_file file;
    data_format format = FORMAT_TEXT;
    record_facts facts = {0};
    moiety_status status = input_open(&file, path, err);
    if (!status) status = data_format_of(&format, path, t->tokenizer.is_named_bytes, err);
    if (!status && format == FORMAT_TOKEN_IDS)
        status = REFUSE(err, "%s holds token ids rather than text; name it directly in data.train",
                        path);
    if (!status) status = file_part_find(&t->input, &t->encoder, &file, format, 0, 1, err);
    if (!status)
        status = encode_file(&facts, &t->encoder, &t->input, (record_split){0}, t->threads,
                             &(id_receiver){append_ids, report_bytes, t}, err);
    t->bytes_before += file.size;
    t->mapped |= facts.mapped;
    input_close(&file);
    return status;
}

static moiety_status write_header(tokenize_job *t, moiety_error *err)
{
    const npy_header header = npy_header_for(t->count, (int)t->id_size);
    if (fcntl(t->out.descriptor, F_SETFL, 0) != 0 || lseek(t->out.descriptor, 0, SEEK_SET) != 0)
        return FAIL_IO(err, "rewind", t->out.path);
    return output_write(&t->out, &header, sizeof header, err);
}

static moiety_status write_ids(tokenize_job *t, const char *path, moiety_error *err)
{
    const int64_t vocab_size = encoder_vocab_size(t->encoder.text);
    t->id_size = vocab_size <= 1 << 8 ? 1 : vocab_size <= 1 << 16 ? 2 : 4;
    moiety_status status = output_continue(&t->out, path, 0, err);
    if (!status) status = write_header(t, err);
    for (size_t i = 0; !status && i < t->paths.count; i++)
        status = append_file(t, t->paths.items[i], err);
    if (!status) status = column_map_check_used(&t->columns, t->mapped, err);
    if (!status) status = flush_ids(t, err);
    if (!status) status = write_header(t, err);
    return output_close(&t->out, status, err);
}

/* If the process is killed, the next attempt reuses its partial file. */
static moiety_status write_atomically(tokenize_job *t, const char *to, moiety_error *err)
{
    char partial_name[NAME_MAX + 1];
    snprintf(partial_name, sizeof partial_name, ".partial-%s", path_name(to));
    const file_path folder = path_parent(to), partial = path_join(folder.text, partial_name);
    file_lock lock = {0};
    bool busy = false;
    moiety_status status = refuse_unexpanded(to, err);
    if (!status) status = check_paths(t, to, partial.text, err);
    if (!status) status = folder_make(folder.text, err);
    if (!status) status = lock_take(&lock, partial.text, &busy, err);
    if (busy) status = REFUSE(err, "another process is writing %s; wait, or name another file", to);
    if (status) return status;
    status = write_ids(t, partial.text, err);
    if (!status) status = path_move(partial.text, to, err);
    if (status) unlink(partial.text);
    lock_release(&lock);
    return status ? status : folder_sync(folder.text, err);
}

static char *summary_json(const tokenize_job *t, const char *to)
{
    char dtype_text[32];
    snprintf(dtype_text, sizeof dtype_text, "uint%zu", 8 * t->id_size);
    json_object *summary =
        JSON_OBJECT({"path", json_lossy_string(to)}, {"tokens", json_object_new_int64(t->count)},
                    {"dtype", json_object_new_string(dtype_text)},
                    {"vocab_size", json_object_new_int64(encoder_vocab_size(t->encoder.text))},
                    {"files", json_object_new_int64((int64_t)t->paths.count)},
                    {"bytes", json_object_new_int64(t->bytes)});
    char *line = json_line(summary);
    json_object_put(summary);
    return line;
}

moiety_status moiety_tokenize_with(char **json, const char *tokenizer_name, const char *const *data,
                                   size_t data_count, const char *to, int threads,
                                   const moiety_data_options *options, moiety_error *err)
{
    *json = NULL;
    if (threads < 0 || threads > MAX_THREADS)
        return REFUSE(err, "the thread count is %d; use 1 to %d", threads, MAX_THREADS);
    if (data_count == 0) return REFUSE(err, "no input file was given; name at least one");
    tokenize_job t = {.threads = threads ? threads : cpu_default_threads(machine_cores()),
                      .options = options};
    moiety_status status = open_encoder(&t, tokenizer_name, err);
    const text_list patterns = {(char **)data, data_count};
    if (!status) status = data_files_list(&t.paths, &patterns, data_paths_expand, &t.notes, err);
    for (size_t i = 0; options->note && i < t.notes.count; i++)
        options->note(options->user, t.notes.items[i]);
    if (!status) status = write_atomically(&t, to, err);
    if (!status && !(*json = summary_json(&t, to))) status = FAIL_MEMORY(err);
    buffer_free(&t.unwritten);
    text_list_clear(&t.paths);
    text_list_clear(&t.notes);
    record_encoder_close(&t.encoder);
    column_map_clear(&t.columns);
    tokenizer_free(&t.tokenizer);
    return status;
}

moiety_status moiety_tokenize(char **json, const char *tokenizer_name, const char *const *data,
                              size_t data_count, const char *to, int threads,
                              moiety_progress_callback report, void *user, moiety_error *err)
{
    const moiety_data_options options = {.progress = report, .user = user};
    return moiety_tokenize_with(json, tokenizer_name, data, data_count, to, threads, &options, err);
}
