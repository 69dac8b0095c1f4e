/* Fuzzes a .npy file, compressed or not, both as token ids and as images with labels. */
#include "workloads.h"

#include "formats/npy.h"

static void fix_up(const char *name, byte_buffer *file)
{
    (void)name;
    fill_length(file, NPY_MAGIC_SIZE + 2, 4);
    fill_length(file, NPY_MAGIC_SIZE + 2, 2);
}

static void exercise(void)
{
    exercise_corpus("data.npy", "bytes", "none");
    if (path_exists("ids.bin")) exercise_corpus("ids.bin", "bytes", "int16");
    exercise_images("data.npy", "labels.npy");
}

const fuzz_target target = {NAMES("data.npy", "labels.npy", "ids.bin"), .fix_up = fix_up,
                            .exercise = exercise};
