/* Reading numbers from the text files of /proc and /sys. */
#pragma once

/* Finds the first line of folder/name that starts with `label`, and returns the number at index
 * `column` after the label. Returns NaN if there is none. */
double kernel_file_number(const char *folder, const char *name, const char *label, int column);
