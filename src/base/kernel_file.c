/* Reading numbers from the text files of /proc and /sys. */
#include "base/kernel_file.h"

#include <limits.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

double kernel_file_number(const char *folder, const char *name, const char *label, int column)
{
    char line[PATH_MAX + 64];
    snprintf(line, sizeof line, "%s/%s", folder, name);
    FILE *file = fopen(line, "re");
    if (!file) return NAN;
    double value = NAN;
    while (fgets(line, sizeof line, file)) {
        if (strncmp(line, label, strlen(label)) != 0) continue;
        char *end = line + strlen(label);
        for (int i = 0; i <= column; i++) {
            const char *start = end;
            value = (double)strtoll(start, &end, 10);
            if (end == start) value = NAN;
        }
        break;
    }
    fclose(file);
    return value;
}
