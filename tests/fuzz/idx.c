/* IDX files of images and labels, plain or packed, on to their patches. */
#include "uses.h"

static void exercise(void)
{
    use_images("images-idx3-ubyte", NULL);
}

const fuzz_target target = {NAMES("images-idx3-ubyte", "labels-idx1-ubyte"), .exercise = exercise};
