/* Expanding a path, a glob or a folder into data files.
 *
 * A run's own output never counts as data, so that the list is the same when the run resumes. */
#include "formats/data_paths.h"

#include "base/buffer.h"
#include "base/folder.h"
#include "base/integer.h"
#include "base/path.h"
#include "formats/data_format.h"
#include "formats/data_splits.h"
#include "formats/token_file.h"

#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>

/* These lists hold patterns, which are separated by spaces and match in any case. */

/* Text files that describe a dataset or a project. */
static const char documentation[] =
    "readme.* readme[-_]* licen[cs]e.* licen[cs]e[-_]* changelog.* changes.* copying.* notice.* "
    "authors.* contributing.* citation.* code_of_conduct.* datasheet.* requirements.txt "
    "requirements[-_]*.txt cmakelists.txt checksums.* md5sums.* sha256sums.*";

/* Files of datasets, models, tokenizers and runs that have the extension of a data file. */
static const char metadata[] =
    "dataset_info.json dataset_infos.json dataset_dict.json state.json config.json "
    "generation_config.json adapter_config.json *.index.json pytorch_model*.bin adapter_model.bin "
    "training_args.bin trainer_state.json tokenizer.json tokenizer_config.json added_tokens.json "
    "special_tokens_map.json chat_template.json vocab.json vocab.txt merges.txt metrics.jsonl "
    "trainer.json";

/* Any one of these files marks the folder of a model or of a tokenizer. */
static const char model_files[] =
    "model*.safetensors pytorch_model*.bin adapter_config.json tokenizer.json "
    "tokenizer_config.json tokenizer.model merges.txt";

static const char former_checkpoints[] = "pruned-step-[0-9]* damaged-step-[0-9]*";
static const char token_cache_files[] =
    "????????????????.ids ????????????????.stamp ????????????????.*partial";

static bool matches_any(const char *name, const char *patterns)
{
    for (const char *at = patterns; *at; at += strspn(at, " ")) {
        char pattern[32];
        const int length = (int)strcspn(at, " ");
        snprintf(pattern, sizeof pattern, "%.*s", length, at);
        if (fnmatch(pattern, name, FNM_CASEFOLD) == 0) return true;
        at += length;
    }
    return false;
}

static bool holds(const char *folder, const char *name)
{
    return path_exists(path_join(folder, name).text);
}

/* A copy of an output folder may lack the lock, which is a hidden file. */
static bool is_output_folder(const char *folder)
{
    return holds(folder, ".moiety-lock") ||
           (holds(folder, "metrics.jsonl") && holds(folder, "latest"));
}

static bool is_model_or_output(const char *folder, const text_list *names)
{
    for (size_t i = 0; i < names->count; i++) {
        if (matches_any(names->items[i], model_files)) return true;
    }
    return matches_any(path_name(folder), former_checkpoints) || is_output_folder(folder);
}

static bool is_data_file(const char *folder, const char *name)
{
    data_format format;
    if (!data_format_named(&format, name) || matches_any(name, metadata)) return false;
    if (format == FORMAT_TEXT) return !matches_any(name, documentation);
    /* The datasets library keeps the results of `map` and `filter` beside a dataset's own files. */
    return !matches_any(name, "cache-*.arrow") || !holds(folder, "dataset_info.json");
}

typedef struct {
    size_t named_length; /* of the start of every path that the user wrote without wildcards */
    bool has_folders;
    text_list files, left_out;
} file_search;

/* The folder that the user names is searched even if it also holds a model or a run's output. */
static moiety_status add_folder(void *user, const char *folder, const text_list *names,
                                bool *descends, moiety_error *err)
{
    file_search *s = user;
    *descends = strlen(folder) <= s->named_length || !is_model_or_output(folder, names);
    if (!*descends) return text_list_add(&s->left_out, err, "%s", path_join(folder, "").text);
    moiety_status status = MOIETY_OK;
    for (size_t i = 0; !status && i < names->count; i++) {
        const char *name = names->items[i];
        const file_path path = path_join(folder, name);
        if (path_is_folder(path.text) || is_megatron_index_path(path.text)) continue;
        if (is_data_file(folder, name))
            status = text_list_add(&s->files, err, "%s", path.text);
        else if (!matches_any(name, token_cache_files))
            status = text_list_add(&s->left_out, err, "%s", path.text);
    }
    return status;
}

static moiety_status search_folder(file_search *s, const char *folder, moiety_error *err)
{
    s->has_folders = true;
    return folder_visit(path_trimmed(folder).text, add_folder, s, err);
}

static int compare_to_item(const void *text, const void *item)
{
    return strcmp(text, *(char *const *)item);
}

static bool is_listed(const text_list *sorted, const char *text)
{
    return bsearch(text, sorted->items, sorted->count, sizeof *sorted->items, compare_to_item);
}

/* Returns whether a match lies in a folder that is a match too, whose search then covers it. */
static bool is_covered(const char *match, const text_list *matches)
{
    file_path folder = path_trimmed(match);
    for (char *slash; (slash = strrchr(folder.text, '/'));) {
        slash[1] = '\0';
        if (is_listed(matches, folder.text)) return true;
        slash[0] = '\0';
        if (is_listed(matches, folder.text)) return true;
    }
    return false;
}

/* Returns whether a wildcard has led into a run's output folder. */
static bool is_in_output(const char *match, size_t named_length)
{
    file_path folder = path_trimmed(match);
    for (char *slash; (slash = strrchr(folder.text, '/')) && slash > folder.text + named_length;) {
        *slash = '\0';
        if (is_output_folder(folder.text)) return true;
    }
    return false;
}

static moiety_status search_glob(file_search *s, const char *pattern, moiety_error *err)
{
    s->named_length = strcspn(pattern, "*?[");
    while (s->named_length > 0 && pattern[s->named_length - 1] != '/') s->named_length--;
    text_list matches = {0};
    moiety_status status = glob_expand(pattern, &matches, err);
    for (size_t i = 0; !status && i < matches.count; i++) {
        const char *match = matches.items[i];
        if (matches_any(path_name(match), ". ..") || is_covered(match, &matches) ||
            is_megatron_index_path(match))
            continue;
        if (is_in_output(match, s->named_length))
            status = text_list_add(&s->left_out, err, "%s", match);
        else if (path_is_folder(match))
            status = search_folder(s, match, err);
        else
            status = text_list_add(&s->files, err, "%s", match);
    }
    text_list_clear(&matches);
    return status;
}

/* Says what was left out, in a note or, if there is no data file, in an error. */
static moiety_status report_left_out(const file_search *s, const char *pattern, text_list *notes,
                                     moiety_error *err)
{
    enum { SHOWN = 4 };
    const size_t count = s->left_out.count;
    byte_buffer names = {0};
    for (size_t i = 0; i < count && i < SHOWN; i++)
        buffer_format(&names, "%s%.150s", i ? ", " : "", s->left_out.items[i]);
    if (count > SHOWN) buffer_format(&names, " and %zu more", count - SHOWN);
    moiety_status status = buffer_status(&names, err);
    if (!status && s->files.count == 0)
        status = REFUSE(err,
                        "%s holds no data files%s%s; in a folder, those end in .jsonl, .ndjson, "
                        ".json, .parquet, .arrow, .feather, .csv, .tsv, .txt, .text, .md, .npy or "
                        ".bin; name a file of any other kind by its path or by a glob",
                        pattern, count ? ", only " : "", count ? names.bytes : "");
    else if (!status && notes && count)
        status = text_list_add(notes, err, "%s: left out %zu %s: %s", pattern, count,
                               count == 1 ? "file or folder that is not data"
                                          : "files or folders that are not data",
                               names.bytes);
    buffer_free(&names);
    return status;
}

/* A glob that version 0.1.0 could read keeps its meaning, which is every file that it matches. That
 * version took `**` for `*`, and refused folders, Parquet and Arrow among the matches. */
static bool is_plain_glob(const file_search *s, const char *pattern)
{
    for (size_t i = 0; !s->has_folders && i < s->files.count; i++) {
        data_format format;
        data_format_named(&format, s->files.items[i]);
        if (format == FORMAT_PARQUET || format == FORMAT_ARROW) return false;
        if (strstr(pattern, "**") && fnmatch(pattern, s->files.items[i], FNM_PATHNAME) != 0)
            return false;
    }
    return !s->has_folders;
}

static moiety_status choose_files(file_search *s, const char *pattern, data_purpose purpose,
                                  text_list *notes, moiety_error *err)
{
    if (is_plain_glob(s, pattern)) return MOIETY_OK;
    moiety_status status = keep_current_snapshots(&s->files, pattern, notes, err);
    if (!status) status = keep_split(&s->files, purpose, pattern, notes, err);
    return status || !s->has_folders ? status : refuse_dataset_dict(&s->files, err);
}

/* Puts a folder's own files before those of its subfolders. */
static int by_folder_and_name(const void *a, const void *b)
{
    const char *first = *(char *const *)a, *second = *(char *const *)b;
    const int64_t lengths[] = {path_name(first) - first, path_name(second) - second};
    const int order = memcmp(first, second, (size_t)min_i64(lengths[0], lengths[1]));
    if (order || lengths[0] == lengths[1]) return order ? order : strcmp(first, second);
    return lengths[0] < lengths[1] ? -1 : 1;
}

static bool is_megatron_prefix(const char *prefix)
{
    file_path index;
    snprintf(index.text, sizeof index.text, "%s.idx", prefix);
    return path_exists(index.text) && is_megatron_index_path(index.text);
}

static moiety_status expand(const char *pattern, data_purpose purpose, text_list *paths,
                            text_list *notes, moiety_error *err)
{
    if (strcmp(pattern, "**") == 0) pattern = ".";
    const bool is_folder = path_is_folder(pattern), exists = path_exists(pattern);
    if (!exists && is_megatron_prefix(pattern)) return text_list_add(paths, err, "%s.bin", pattern);
    if (!is_folder && (exists || !strpbrk(pattern, "*?[")))
        return text_list_add(paths, err, "%s", pattern);

    file_search s = {.named_length = strlen(path_trimmed(pattern).text)};
    moiety_status status = (is_folder ? search_folder : search_glob)(&s, pattern, err);
    text_list_sort(&s.files, 0);
    text_list_sort(&s.left_out, 0);
    if (!status) status = report_left_out(&s, pattern, notes, err);
    if (!status) status = choose_files(&s, pattern, purpose, notes, err);
    if (s.files.count && (s.has_folders || strstr(pattern, "**")))
        qsort(s.files.items, s.files.count, sizeof *s.files.items, by_folder_and_name);
    for (size_t i = 0; !status && i < s.files.count; i++)
        status = text_list_add(paths, err, "%s", s.files.items[i]);
    text_list_clear(&s.files);
    text_list_clear(&s.left_out);
    return status;
}

moiety_status data_paths_expand(const char *pattern, text_list *paths, text_list *notes,
                                moiety_error *err)
{
    return expand(pattern, FOR_TRAINING, paths, notes, err);
}

moiety_status data_paths_expand_held_out(const char *pattern, text_list *paths, text_list *notes,
                                         moiety_error *err)
{
    return expand(pattern, FOR_VALIDATION, paths, notes, err);
}
