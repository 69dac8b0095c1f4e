/* Expanding data paths and globs, removing duplicates, and keeping training and validation files
 * apart. */
#include "data/file_list.h"

#include "base/folder.h"
#include "formats/data_splits.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

typedef enum { KEPT, REPEATED, LEFT_OUT } decision;

typedef struct {
    uint64_t device, inode; /* both zero for a path that does not exist */
    size_t index;           /* its index among all the paths */
    size_t pattern, group;  /* within its side */
    int side;
    bool is_named, is_shared;
    decision decision;
} found_file;

typedef struct {
    text_list paths;
    found_file *files; /* one for each path */
    text_list *notes;
} search;

moiety_status expand_globs(const char *pattern, text_list *paths, text_list *notes,
                           moiety_error *err)
{
    (void)notes;
    return glob_expand(pattern, paths, err);
}

/* A Megatron dataset is named by its path without the extension. */
static bool is_own_path(const char *pattern, const char *path)
{
    const size_t length = strlen(pattern);
    return strncmp(path, pattern, length) == 0 && (!path[length] || !strcmp(path + length, ".bin"));
}

static moiety_status add_pattern(search *s, pattern_list list, size_t index, int side,
                                 moiety_error *err)
{
    const size_t first = s->paths.count;
    const char *pattern = list.patterns->items[index];
    const moiety_status status = list.expand(pattern, &s->paths, s->notes, err);
    if (status) return status;
    found_file *grown = realloc(s->files, (s->paths.count + 1) * sizeof *grown);
    if (!grown) return FAIL_MEMORY(err);
    s->files = grown;
    for (size_t i = first; i < s->paths.count; i++) {
        struct stat info;
        const bool exists = stat(s->paths.items[i], &info) == 0;
        grown[i] = (found_file){.device = exists ? info.st_dev : 0,
                                .inode = exists ? info.st_ino : 0,
                                .index = i,
                                .pattern = index,
                                .group = list.groups ? list.groups[index] : 0,
                                .side = side,
                                .is_named = is_own_path(pattern, s->paths.items[i])};
    }
    return MOIETY_OK;
}

static int compare(uint64_t a, uint64_t b)
{
    return (a > b) - (a < b);
}

static int by_index(const void *a, const void *b)
{
    return compare(((const found_file *)a)->index, ((const found_file *)b)->index);
}

static int by_inode(const void *a, const void *b)
{
    const found_file *first = a, *second = b;
    if (first->device != second->device) return compare(first->device, second->device);
    return first->inode != second->inode ? compare(first->inode, second->inode) : by_index(a, b);
}

/* Decides which entries to keep. All of `same` are one inode, in the user's order. Several links to
 * it that one glob matches are all kept, since that is how a folder gives a file more weight. */
static void decide(found_file *same, size_t count)
{
    bool named[2] = {false, false}, matched[2] = {false, false};
    for (const found_file *f = same; f < same + count; f++)
        (f->is_named ? named : matched)[f->side] = true;
    const found_file *first_match = NULL; /* in the current side and group */
    for (found_file *f = same; f < same + count; f++) {
        f->is_shared = named[TRAIN_FILES] && named[VALID_FILES];
        if (f->is_named) continue;
        if (!first_match || first_match->side != f->side || first_match->group != f->group)
            first_match = f;
        const bool belongs_to_other_side =
            named[!f->side] || (f->side == TRAIN_FILES && matched[VALID_FILES]);
        if (f->pattern != first_match->pattern)
            f->decision = REPEATED;
        else if (belongs_to_other_side && !named[f->side])
            f->decision = LEFT_OUT;
    }
}

static void decide_all(found_file *files, size_t count)
{
    qsort(files, count, sizeof *files, by_inode);
    for (size_t begin = 0, end = 0; begin < count; begin = end) {
        while (end < count && files[end].device == files[begin].device &&
               files[end].inode == files[begin].inode)
            end++;
        if (files[begin].inode) decide(files + begin, end - begin);
    }
    qsort(files, count, sizeof *files, by_index);
}

/* Notes each pattern that still has several splits after the other side has taken its files. */
static moiety_status note_splits(const data_split *split, int side, const text_list *patterns,
                                 text_list *notes, moiety_error *err)
{
    const text_list *paths = &split->paths[side];
    const size_t *pattern_of = split->patterns[side];
    moiety_status status = MOIETY_OK;
    for (size_t begin = 0, end = 0; !status && begin < paths->count; begin = end) {
        while (end < paths->count && pattern_of[end] == pattern_of[begin]) end++;
        status = note_mixed_splits(&(text_list){paths->items + begin, end - begin},
                                   patterns->items[pattern_of[begin]], notes, err);
    }
    return status;
}

moiety_status data_files_split(data_split *split, pattern_list train, pattern_list valid,
                               text_list *notes, moiety_error *err)
{
    *split = (data_split){0};
    search s = {.notes = notes};
    moiety_status status = MOIETY_OK;
    for (int side = TRAIN_FILES; !status && side <= VALID_FILES; side++) {
        const pattern_list list = side == TRAIN_FILES ? train : valid;
        split->failed_side = side;
        for (size_t i = 0; !status && i < list.patterns->count; i++)
            status = add_pattern(&s, list, i, side, err);
    }
    for (int side = TRAIN_FILES; !status && side <= VALID_FILES; side++) {
        split->patterns[side] = calloc(s.paths.count + 1, sizeof(size_t));
        if (!split->patterns[side]) status = FAIL_MEMORY(err);
    }
    if (!status && s.files) decide_all(s.files, s.paths.count);
    for (size_t i = 0; !status && s.files && i < s.paths.count; i++) {
        const found_file *f = &s.files[i];
        text_list *lists = f->decision == KEPT ? split->paths : split->left_out;
        if (f->decision == KEPT) split->patterns[f->side][lists[f->side].count] = f->pattern;
        if (f->decision != REPEATED)
            status = text_list_add(&lists[f->side], err, "%s", s.paths.items[i]);
        if (!status && f->is_shared)
            status = text_list_add(&split->shared, err, "%s", s.paths.items[i]);
    }
    if (!status) status = note_splits(split, TRAIN_FILES, train.patterns, notes, err);
    if (!status) status = note_splits(split, VALID_FILES, valid.patterns, notes, err);
    text_list_clear(&s.paths);
    free(s.files);
    return status;
}

void data_split_clear(data_split *split)
{
    for (int side = TRAIN_FILES; side <= VALID_FILES; side++) {
        text_list_clear(&split->paths[side]);
        text_list_clear(&split->left_out[side]);
        free(split->patterns[side]);
        split->patterns[side] = NULL;
    }
    text_list_clear(&split->shared);
}

moiety_status data_files_list(text_list *paths, const text_list *patterns, pattern_expander *expand,
                              text_list *notes, moiety_error *err)
{
    data_split split;
    const moiety_status status = data_files_split(&split, (pattern_list){patterns, expand},
                                                  (pattern_list){&(text_list){0}}, notes, err);
    *paths = split.paths[TRAIN_FILES];
    split.paths[TRAIN_FILES] = (text_list){0};
    data_split_clear(&split);
    return status;
}
