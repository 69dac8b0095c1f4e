/* The moiety command, with counters of what a rank does to save and load tensor files. It saves
 * small files, so that a small model has as many of them as a large one.
 *
 *     COUNT_SHARD_BYTES  the size of the files that it saves
 *     COUNT_INTO         a folder that gets a JSON file of counts from each process */
#include "checkpoint/checkpoint.h"
#include "command.h"

#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

/* The linker's --wrap option sends the library's calls of a function to its wrapper. */
#define WRAP(function)                                                                             \
    __typeof__(function) real_##function __asm__("__real_" #function);                             \
    __typeof__(function) counted_##function __asm__("__wrap_" #function)
WRAP(open64);
WRAP(input_read);
WRAP(flat_buffer_gather_as);
WRAP(write_tensors);

static struct {
    _Atomic long long opens;   /* of tensor files */
    _Atomic long long headers; /* reads at the start of a tensor file */
    _Atomic long long bytes;   /* read from tensor files */
    _Atomic long long indexes; /* opens of index files */
    _Atomic long long gathers; /* ranges of tensors whose owners were looked up for a writer */
} counts;

static bool is_tensor_file(const char *path)
{
    return text_ends_with(path, ".safetensors");
}

int counted_open64(const char *path, int flags, ...)
{
    counts.opens += is_tensor_file(path);
    counts.indexes += text_ends_with(path, ".index.json");
    va_list rest;
    va_start(rest, flags);
    const mode_t mode = flags & O_CREAT ? va_arg(rest, mode_t) : 0;
    va_end(rest);
    return real_open64(path, flags, mode);
}

moiety_status counted_input_read(const input_file *file, int64_t offset, void *bytes, size_t size,
                                 moiety_error *err)
{
    if (is_tensor_file(file->path)) {
        counts.headers += offset == 0;
        counts.bytes += (long long)size;
    }
    return real_input_read(file, offset, bytes, size, err);
}

void counted_flat_buffer_gather_as(const flat_buffer *f, int64_t index, range elements, dtype type,
                                   int recipient, void *to)
{
    counts.gathers++;
    real_flat_buffer_gather_as(f, index, elements, type, recipient, to);
}

moiety_status counted_write_tensors(moiety_comm *world, const char *folder, const tensor_set *sets,
                                    int set_count, const write_options *options,
                                    json_object *manifest, moiety_error *err)
{
    write_options smaller = *options;
    const char *bytes = getenv("COUNT_SHARD_BYTES");
    if (bytes && options->shard_bytes == DEFAULT_SHARD_BYTES)
        smaller.shard_bytes = strtoll(bytes, NULL, 10);
    return real_write_tensors(world, folder, sets, set_count, &smaller, manifest, err);
}

int main(int argc, char **argv)
{
    const int status = run_command_line(argc, argv, NULL);
    const char *folder = getenv("COUNT_INTO");
    char name[32];
    snprintf(name, sizeof name, "%d.json", (int)getpid());
    FILE *file = folder ? fopen(path_join(folder, name).text, "w") : NULL;
    if (!file) return status;
    fprintf(file,
            "{\"opens\": %lld, \"headers\": %lld, \"bytes\": %lld, \"indexes\": %lld, "
            "\"gathers\": %lld}\n",
            counts.opens, counts.headers, counts.bytes, counts.indexes, counts.gathers);
    fclose(file);
    return status;
}
