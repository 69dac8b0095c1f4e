/* Reading numbers from the text files of /proc and /sys. */
#pragma once

/* The `column`-th number after `label` on the first line that starts with it, or else NaN. */
double kernel_file_number(const char *folder, const char *name, const char *label, int column);
