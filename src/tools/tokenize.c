/* Implements moiety_tokenize, which writes the token ids of text files to a .npy file. */
#include "base/folder.h"
#include "base/hub.h"
#include "base/machine.h"
#include "base/unexpanded.h"
#include "compute/device.h"
#include "config/config.h"
#include "data/file_list.h"
#include "formats/npy.h"
#include "formats/text_file.h"
#include "tokenizer/encoder.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

typedef struct {
    text_encoder *encoder;
    text_list paths;
    const char *path; /* `path` is the input that is being read. */
    int threads;
    moiety_progress_callback report;
    void *user;
    int64_t bytes;        /* `bytes` is the total size of the inputs. */
    int64_t bytes_before; /* `bytes_before` is the size of the inputs before `path`. */
    int64_t bytes_read;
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

static moiety_status open_encoder(text_encoder **out, const char *tokenizer_name, moiety_error *err)
{
    tokenizer t;
    int64_t eos_id = -1;
    const file_path path = hub_resolve(tokenizer_name);
    const char *path_text = path.text;
    moiety_status status = tokenizer_read_named(&t, tokenizer_name, err);
    if (!status && strcmp(tokenizer_name, "bytes") != 0)
        status = read_model_eos_id(&eos_id, path_text, err);
    if (!status && (status = encoder_open(out, &t, eos_id, err)))
        error_prefix(err, "%s",
                     strcmp(path_name(path_text), "tokenizer.json") ? path_text
                                                                    : path_parent(path_text).text);
    tokenizer_free(&t);
    return status;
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
    if (ids->is_record)
        return REFUSE(err,
                      "%s:%lld: this record has a prompt, which a .npy file cannot mark; give the "
                      "file itself to data.train",
                      t->path, (long long)ids->line);

    /* Ids are little-endian, so each 4-byte copy overwrites the previous id's high zero bytes. */
    const size_t count = (size_t)ids->count, size = t->id_size;
    if (!buffer_reserve(&t->unwritten, count * size + sizeof(int32_t))) return FAIL_MEMORY(err);
    char *to = t->unwritten.bytes + t->unwritten.size;
    for (size_t i = 0; i < count; i++) memcpy(to + i * size, &ids->ids[i], sizeof(int32_t));
    t->unwritten.size += count * size;
    t->count += ids->count;
    return t->unwritten.size < WRITE_BYTES ? MOIETY_OK : flush_ids(t, err);
}

static void report_bytes(void *user, int64_t file_bytes_read, int64_t total)
{
    tokenize_job *t = user;
    (void)total;
    t->bytes_read = t->bytes_before + file_bytes_read;
    if (t->report) t->report(t->user, t->bytes_read, t->bytes);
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
    const int64_t vocab_size = encoder_vocab_size(t->encoder);
    t->id_size = vocab_size <= 1 << 8 ? 1 : vocab_size <= 1 << 16 ? 2 : 4;
    moiety_status status = output_continue(&t->out, path, 0, err);
    if (!status) status = write_header(t, err);
    for (size_t i = 0; !status && i < t->paths.count; i++) {
        t->path = t->paths.items[i];
        t->bytes_before = t->bytes_read;
        status = encoder_stream(t->encoder, t->path, t->threads,
                                &(id_receiver){append_ids, report_bytes, t}, err);
    }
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
                    {"vocab_size", json_object_new_int64(encoder_vocab_size(t->encoder))},
                    {"files", json_object_new_int64((int64_t)t->paths.count)},
                    {"bytes", json_object_new_int64(t->bytes)});
    char *line = json_line(summary);
    json_object_put(summary);
    return line;
}

moiety_status moiety_tokenize(char **json, const char *tokenizer_name, const char *const *data,
                              size_t data_count, const char *to, int threads,
                              moiety_progress_callback report, void *user, moiety_error *err)
{
    *json = NULL;
    if (threads < 0 || threads > MAX_THREADS)
        return REFUSE(err, "the thread count is %d; use 1 to %d", threads, MAX_THREADS);
    if (data_count == 0) return REFUSE(err, "no input file was given; name at least one");
    tokenize_job t = {.threads = threads ? threads : cpu_default_threads(machine_cores()),
                      .report = report,
                      .user = user};
    moiety_status status = open_encoder(&t.encoder, tokenizer_name, err);
    const text_list patterns = {(char **)data, data_count};
    if (!status) status = data_files_list(&t.paths, &patterns, expand_data_path, err);
    if (!status) status = write_atomically(&t, to, err);
    if (!status && !(*json = summary_json(&t, to))) status = FAIL_MEMORY(err);
    buffer_free(&t.unwritten);
    text_list_clear(&t.paths);
    encoder_free(t.encoder);
    return status;
}
