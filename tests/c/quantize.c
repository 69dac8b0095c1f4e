/* Quantizes the fp32 values on standard input, for test_quantized_values.py. It writes the blocks
 * to standard output, and after them the widened values.
 *
 * usage: quantize q8_0|nf4 COUNT */
#include "compute/dtype.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static bool quantize(dtype type, size_t count, float *values, void *blocks)
{
    if (fread(values, sizeof *values, count, stdin) != count) return false;
    const int64_t stored = dtype_from_floats(blocks, type, values, (int64_t)count);
    if (stored < (int64_t)count) {
        (void)fprintf(stderr, "value %lld is refused\n", (long long)stored);
        return false;
    }
    dtype_widen(values, type, blocks, stored);
    return fwrite(blocks, dtype_bytes(type, stored), 1, stdout) == 1 &&
           fwrite(values, sizeof *values, count, stdout) == count;
}

int main(int argc, char **argv)
{
    if (argc != 3) return EXIT_FAILURE;
    const dtype type = strcmp(argv[1], dtype_torch_name(DTYPE_NF4)) == 0 ? DTYPE_NF4 : DTYPE_Q8_0;
    const size_t count = strtoul(argv[2], NULL, 10);
    float *values = calloc(count, sizeof *values);
    void *blocks = malloc(dtype_bytes(type, (int64_t)count));
    const bool succeeded = values && blocks && quantize(type, count, values, blocks);
    free(values);
    free(blocks);
    return succeeded ? EXIT_SUCCESS : EXIT_FAILURE;
}
