/* Parses and formats byte counts with units, such as "5GB". */
#pragma once

/* Returns the number of bytes, or NaN unless `text` is a positive number with an optional unit such
 * as G, GB or GiB. */
double parse_size(const char *text);

/* Returns bytes per second, or NaN unless `text` is a size followed by B/s or Bps, or by b/s, bit/s
 * or bps for bits. */
double parse_bandwidth(const char *text);

typedef struct {
    char text[32];
} size_text;

/* Formats a byte count with three significant digits and a decimal unit, as in "3.21 GB". */
size_text format_size(double bytes);
