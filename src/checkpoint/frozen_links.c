/* Hard-linking the files of frozen weights from an earlier checkpoint. */
#include "checkpoint/frozen_links.h"

#include "base/folder.h"
#include "checkpoint/manifest.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static bool has_same_header(const input_file *old, const tensor_file *f)
{
    char *header = NULL, *old_header = NULL;
    size_t size = 0;
    const bool same = !tensor_file_header(f, &header, &size, NULL) && (old_header = malloc(size)) &&
                      !input_read(old, 0, old_header, size, NULL) &&
                      memcmp(header, old_header, size) == 0;
    free(header);
    free(old_header);
    return same;
}

/* Returns the linked file's size and checksum, or zeros if it is not linked. The whole file is read
 * first, so that damage to one checkpoint does not pass to the next. */
static file_facts try_link(const char *folder, const tensor_file *f,
                           const earlier_checkpoint *earlier)
{
    /* The EMA's folder has the same frozen files as the weights, so both link to the weights'. */
    const char *old_name = path_name(f->name);
    const file_path from = path_join(earlier->folder.text, old_name),
                    to = path_join(folder, f->name);
    input_file old;
    file_facts facts = {0};
    const bool linked =
        !input_open(&old, from.text, NULL) && has_same_header(&old, f) &&
        !summed_scan(&old, (range){0, old.size}, &facts.sum, NULL, NULL) &&
        !manifest_compare(earlier->manifest, earlier->folder.text, old_name, facts.sum, NULL) &&
        !folder_make(path_parent(to.text).text, NULL) &&
        linkat(AT_FDCWD, from.text, AT_FDCWD, to.text, AT_SYMLINK_FOLLOW) == 0;
    facts.bytes = old.size;
    input_close(&old);
    return linked ? facts : (file_facts){0};
}

/* Each rank checks one of these files, so that none waits for longer than one file takes. */
static void link_wave(moiety_comm *world, const char *folder, tensor_file *files, int64_t count,
                      const earlier_checkpoint *earlier)
{
    const int rank = moiety_comm_rank(world);
    const file_facts own = rank < count ? try_link(folder, &files[rank], earlier) : (file_facts){0};
    for (int64_t i = 0; i < count; i++) {
        files[i].facts = i == rank ? own : (file_facts){0};
        comm_sum(world, &files[i].facts, sizeof(file_facts),
                 "the linking of a checkpoint's frozen files");
        files[i].is_linked = files[i].facts.bytes > 0;
    }
}

static bool is_frozen(const tensor_file *f)
{
    return f->tensors.begin < f->set->frozen_count;
}

void link_frozen_files(moiety_comm *world, const char *folder, tensor_file_list files,
                       const earlier_checkpoint *earlier)
{
    if (!earlier->manifest) return;
    for (int64_t first = 0; first < files.count && !comm_lost(world);) {
        int64_t count = 0;
        while (count < moiety_comm_size(world) && first + count < files.count &&
               is_frozen(&files.at[first + count]))
            count++;
        if (count) link_wave(world, folder, &files.at[first], count, earlier);
        first += max_i64(count, 1);
    }
}
