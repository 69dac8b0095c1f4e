/* Fuzzes a run file, its overrides, and its stack or model config, and then trains a step. */
#include "workloads.h"

#include <stdlib.h>

static void exercise(void)
{
    enum { MAX_OVERRIDES = 8 };
    const char *overrides[MAX_OVERRIDES];
    size_t count = 0, size;
    char *lines = NULL, *rest = NULL;
    file_read_all("overrides", 1 << 20, &lines, &size, NULL);
    for (char *line = lines ? strtok_r(lines, "\n", &rest) : NULL; line && count < MAX_OVERRIDES;
         line = strtok_r(NULL, "\n", &rest))
        overrides[count++] = line;
    write_sample_data();
    exercise_run("run.yaml", overrides, count);
    free(lines);
}

const fuzz_target target = {NAMES("run.yaml", "overrides", "stack.yaml", "config.json"),
                            .exercise = exercise};
