/* A .npy file, plain or packed: as token ids, and as images with their labels. */
#include "uses.h"

#include "formats/npy.h"

static void complete(const char *name, byte_buffer *file)
{
    (void)name;
    fill_length(file, NPY_MAGIC_SIZE + 2, 4);
    fill_length(file, NPY_MAGIC_SIZE + 2, 2);
}

static void exercise(void)
{
    use_corpus("data.npy", "bytes", "none");
    if (path_exists("ids.bin")) use_corpus("ids.bin", "bytes", "int16");
    use_images("data.npy", "labels.npy");
}

const fuzz_target target = {NAMES("data.npy", "labels.npy", "ids.bin"), .complete = complete,
                            .exercise = exercise};
