/* Choosing one snapshot and one split among the files of a folder or a glob.
 *
 * A file's split is a word in its path, as in data/train-00000.parquet or test/part.jsonl. What all
 * the paths have in common at their start is passed over, so that ~/dev/ names no split. */
#include "formats/data_splits.h"

#include "base/hub.h"
#include "base/integer.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define LETTERS "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"

/* Each split is a bit, so that a sum of them is a set. */
enum { TRAIN = 1, VALIDATION = 2, TEST = 4, UNNAMED = 8 };

static const struct {
    const char *word;
    int split;
} split_words[] = {
    {"train", TRAIN},           {"training", TRAIN}, {"val", VALIDATION},  {"valid", VALIDATION},
    {"validation", VALIDATION}, {"dev", VALIDATION}, {"eval", VALIDATION}, {"test", TEST}};

static int split_of_word(const char *word, size_t length)
{
    for (size_t i = 0; i < COUNT_OF(split_words); i++) {
        const char *known = split_words[i].word;
        if (strlen(known) == length && strncasecmp(word, known, length) == 0)
            return split_words[i].split;
    }
    return 0;
}

/* The first component of the path that names exactly one split decides. */
static int split_of(const char *path)
{
    int named = 0;
    for (const char *at = path;; at++) {
        const size_t length = strspn(at, LETTERS);
        named |= split_of_word(at, length);
        at += length;
        if (*at && *at != '/') continue;
        if (named == TRAIN || named == VALIDATION || named == TEST) return named;
        if (!*at) return UNNAMED;
        named = 0;
    }
}

/* Returns the length of the start that all paths share, up to the beginning of a word. */
static size_t common_length(const text_list *files)
{
    if (files->count == 0) return 0;
    const char *first = files->items[0];
    size_t length = strlen(first);
    for (size_t i = 1; i < files->count; i++) {
        while (strncmp(first, files->items[i], length) != 0) length--;
    }
    while (length > 0 && strchr(LETTERS, first[length - 1])) length--;
    return length;
}

/* Returns the first file in one of the splits, or NULL. */
static const char *file_in(const text_list *files, int splits)
{
    const size_t common = common_length(files);
    for (size_t i = 0; i < files->count; i++) {
        if (split_of(files->items[i] + common) & splits) return files->items[i];
    }
    return NULL;
}

/* Removes the items that have been freed and set to NULL. */
static void compact(text_list *files)
{
    size_t kept = 0;
    for (size_t i = 0; i < files->count; i++) {
        if (files->items[i]) files->items[kept++] = files->items[i];
    }
    files->count = kept;
}

moiety_status keep_split(text_list *files, data_purpose purpose, const char *pattern,
                         text_list *notes, moiety_error *err)
{
    const bool has_train = file_in(files, TRAIN), has_validation = file_in(files, VALIDATION);
    const bool has_test = file_in(files, TEST);
    if (has_train + has_validation + has_test < 2 || (purpose == FOR_TRAINING && !has_train))
        return MOIETY_OK;
    const int wanted = purpose == FOR_TRAINING ? TRAIN : has_validation ? VALIDATION : TEST;
    /* Files that name no split belong to the training split, if there is one. */
    const int kept = wanted == TRAIN || !has_train ? wanted | UNNAMED : wanted;
    file_path example;
    snprintf(example.text, sizeof example.text, "%s", file_in(files, ~kept));

    const size_t common = common_length(files), before = files->count;
    for (size_t i = 0; i < files->count; i++) {
        if (split_of(files->items[i] + common) & kept) continue;
        free(files->items[i]);
        files->items[i] = NULL;
    }
    compact(files);
    if (!notes) return MOIETY_OK;
    static const char *const names[] = {
        [TRAIN] = "training", [VALIDATION] = "validation", [TEST] = "test"};
    const size_t more = before - files->count - 1;
    short_text others = {{0}};
    if (more) snprintf(others.text, sizeof others.text, " and %d more", (int)more);
    return text_list_add(notes, err,
                         "%s has several splits, so only its %s split is read; left out %s%s",
                         pattern, names[wanted], example.text, others.text);
}

moiety_status note_mixed_splits(const text_list *files, const char *pattern, text_list *notes,
                                moiety_error *err)
{
    const char *train = file_in(files, TRAIN), *held_out = file_in(files, VALIDATION | TEST);
    if (!notes || !train || !held_out) return MOIETY_OK;
    return text_list_add(notes, err,
                         "%s matches several splits, such as %s and %s, and all of them are read; "
                         "to read one split, narrow the glob",
                         pattern, train, held_out);
}

moiety_status refuse_dataset_dict(const text_list *files, moiety_error *err)
{
    for (size_t i = 1; i < files->count; i++) {
        const file_path split = path_parent(files->items[i - 1]);
        const file_path next = path_parent(files->items[i]), dict = path_parent(split.text);
        if (strcmp(split.text, next.text) != 0 &&
            strcmp(dict.text, path_parent(next.text).text) == 0 &&
            path_exists(path_join(dict.text, "dataset_dict.json").text))
            return REFUSE(err,
                          "%s is a DatasetDict whose splits %s and %s would be read as one; name a "
                          "single split, such as %s",
                          dict.text, path_name(split.text), path_name(next.text), split.text);
    }
    return MOIETY_OK;
}

static bool is_in(const char *path, const file_path *folder)
{
    const size_t length = strlen(folder->text);
    return length && strncmp(path, folder->text, length) == 0 && path[length] == '/';
}

/* Returns the snapshot in the Hub cache that a file lies in, or an empty path. */
static file_path snapshot_of(const char *file)
{
    static const char name[] = "snapshots/";
    for (const char *at = file; (at = strstr(at, name)); at++) {
        const char *end = strchr(at + strlen(name), '/');
        if (!end || (at > file && at[-1] != '/')) continue;
        file_path path;
        snprintf(path.text, sizeof path.text, "%.*sblobs", (int)(at - file), file);
        if (!path_is_folder(path.text)) continue;
        snprintf(path.text, sizeof path.text, "%.*s", (int)(end - file), file);
        return path;
    }
    return (file_path){{0}};
}

/* `files` are those of one repository, which are from several snapshots. */
static moiety_status keep_current(text_list files, const file_path *snapshots, const char *pattern,
                                  text_list *notes, moiety_error *err)
{
    const file_path revision = hub_main_revision(path_parent(snapshots->text).text);
    const file_path current = path_join(snapshots->text, revision.text);
    size_t kept = 0;
    for (size_t i = 0; i < files.count; i++) kept += is_in(files.items[i], &current);
    if (kept == 0)
        return REFUSE(err,
                      "%s has files from several snapshots, and refs/main names none of them; name "
                      "one snapshot, such as %s",
                      pattern, snapshot_of(files.items[0]).text);
    for (size_t i = 0; i < files.count; i++) {
        if (is_in(files.items[i], &current)) continue;
        free(files.items[i]);
        files.items[i] = NULL;
    }
    if (!notes) return MOIETY_OK;
    return text_list_add(notes, err,
                         "%s has several snapshots, so only %s is read, which refs/main names",
                         pattern, current.text);
}

moiety_status keep_current_snapshots(text_list *files, const char *pattern, text_list *notes,
                                     moiety_error *err)
{
    moiety_status status = MOIETY_OK;
    for (size_t begin = 0, end = 1; !status && begin < files->count; begin = end++) {
        const file_path first = snapshot_of(files->items[begin]);
        if (!*first.text) continue;
        const file_path snapshots = path_parent(first.text);
        while (end < files->count && is_in(files->items[end], &snapshots)) end++;
        if (!is_in(files->items[end - 1], &first))
            status = keep_current((text_list){files->items + begin, end - begin}, &snapshots,
                                  pattern, notes, err);
    }
    compact(files);
    return status;
}
