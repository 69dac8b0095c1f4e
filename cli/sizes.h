/* Sizes in bytes, as people write them. */
#pragma once

/* NaN unless it is a positive number with a unit such as G, GB or GiB, or with none. */
double read_size(const char *text);

typedef struct {
    char text[32];
} size_text;

/* "3.21 GB" */
size_text show_size(double bytes);
