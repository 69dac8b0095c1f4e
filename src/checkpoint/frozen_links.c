/* Hard-linking the files of frozen weights from the previous checkpoint. */
#include "checkpoint/frozen_links.h"

#include "base/folder.h"
#include "checkpoint/manifest.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* All members are 64-bit integers, so that comm_sum can gather the structs. */
typedef struct {
    file_checksum checksum; /* zeros if the file was not linked */
    int64_t source_is_damaged;
} link_result;

static bool has_same_header(const input_file *source, const tensor_file *f)
{
    char *header = NULL, *source_header = NULL;
    size_t size = 0;
    const bool same = !tensor_file_header(f, &header, &size, NULL) &&
                      (source_header = malloc(size)) &&
                      !input_read(source, 0, source_header, size, NULL) &&
                      memcmp(header, source_header, size) == 0;
    free(header);
    free(source_header);
    return same;
}

/* The EMA of a frozen tensor equals the tensor, so the EMA's files link to the weights' files. */
static const char *source_name(const tensor_file *f)
{
    return path_name(f->name);
}

/* The source's checksum is verified first, so that damage does not spread to the new checkpoint.
 * The source is also synced, because it may be a copy that the user made just before resuming. */
static link_result try_link(const char *folder, const tensor_file *f,
                            const previous_checkpoint *previous)
{
    const file_path from = path_join(previous->folder.text, source_name(f)),
                    to = path_join(folder, f->name);
    const json_object *listed = json_object_object_get(previous->manifest, source_name(f));
    input_file source = {0};
    file_checksum checksum = {0};
    const bool is_read =
        listed && !input_open(&source, from.text, NULL) &&
        !checksum_scan(&source, (range){0, source.size}, &checksum.sum, NULL, NULL);
    const bool is_damaged = is_read && manifest_compare(previous->manifest, previous->folder.text,
                                                        source_name(f), checksum.sum, NULL);
    const bool is_linked = is_read && !is_damaged && has_same_header(&source, f) &&
                           fsync(source.descriptor) == 0 &&
                           !folder_make(path_parent(to.text).text, NULL) &&
                           linkat(AT_FDCWD, from.text, AT_FDCWD, to.text, AT_SYMLINK_FOLLOW) == 0;
    checksum.bytes = source.size;
    input_close(&source);
    return is_linked ? (link_result){checksum} : (link_result){.source_is_damaged = is_damaged};
}

static moiety_status note_damage(const tensor_file *f, const previous_checkpoint *previous,
                                 text_list *notes, moiety_error *err)
{
    return text_list_add(notes, err,
                         "%s is damaged or was modified, in every checkpoint that shares it by a "
                         "hard link; the new checkpoint has an intact file of frozen weights",
                         path_join(previous->folder.text, source_name(f)).text);
}

/* Rank i verifies and links `files[i]`, so that no rank waits longer than one file takes. */
static moiety_status link_wave(moiety_comm *world, const char *folder, tensor_file *files,
                               int64_t count, const previous_checkpoint *previous, text_list *notes,
                               moiety_error *err)
{
    const int rank = moiety_comm_rank(world);
    link_result *results = calloc((size_t)count, sizeof *results);
    moiety_status status = moiety_comm_agree(world, results ? MOIETY_OK : FAIL_MEMORY(err), err);
    if (status || !results) {
        free(results);
        return status;
    }
    if (rank < count) results[rank] = try_link(folder, &files[rank], previous);
    comm_sum(world, results, (size_t)count * sizeof *results,
             "the linking of a checkpoint's frozen files");
    for (int64_t i = 0; i < count; i++) {
        files[i].checksum = results[i].checksum;
        files[i].is_linked = results[i].checksum.bytes > 0;
        const bool is_ema = source_name(&files[i]) != files[i].name;
        if (!status && rank == 0 && results[i].source_is_damaged && !is_ema)
            status = note_damage(&files[i], previous, notes, err);
    }
    free(results);
    return moiety_comm_agree(world, status, err);
}

moiety_status link_frozen_files(moiety_comm *world, const char *folder, tensor_file_list files,
                                const previous_checkpoint *previous, text_list *notes,
                                moiety_error *err)
{
    moiety_status status = MOIETY_OK;
    for (int64_t first = 0; !status && previous->manifest && first < files.count;) {
        int64_t count = 0;
        while (count < moiety_comm_size(world) && first + count < files.count &&
               file_is_frozen(&files.at[first + count]))
            count++;
        if (count) status = link_wave(world, folder, &files.at[first], count, previous, notes, err);
        first += max_i64(count, 1);
    }
    return status;
}
