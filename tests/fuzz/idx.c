/* Fuzzes IDX files of images and labels, compressed or not, and then reads their patches. */
#include "workloads.h"

static void exercise(void)
{
    exercise_images("images-idx3-ubyte", NULL);
}

const fuzz_target target = {NAMES("images-idx3-ubyte", "labels-idx1-ubyte"), .exercise = exercise};
