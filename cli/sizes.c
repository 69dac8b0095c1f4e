/* Parses and formats byte counts with units, such as "5GB". */
#include "sizes.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

static const char *const units[] = {"B", "kB", "MB", "GB", "TB", "PB"};
enum { UNITS = sizeof units / sizeof *units };

double parse_size(const char *text)
{
    char *unit;
    const double number = strtod(text, &unit);
    if (unit == text || !(number > 0) || !isfinite(number)) return NAN;
    unit += strspn(unit, " ");
    if (!*unit || strcasecmp(unit, "B") == 0) return number;
    for (int power = 1; power < UNITS; power++) {
        if (strncasecmp(unit, units[power], 1) != 0) continue;
        if (!unit[1] || strcasecmp(unit + 1, "B") == 0) return number * pow(1000, power);
        if (strcasecmp(unit + 1, "i") == 0 || strcasecmp(unit + 1, "iB") == 0)
            return number * pow(1024, power);
    }
    return NAN;
}

double parse_bandwidth(const char *text)
{
    static const char *const endings[] = {"B/s", "Bps", "b/s", "bit/s", "bps"};
    const size_t length = strlen(text);
    for (size_t i = 0; i < sizeof endings / sizeof *endings; i++) {
        char size[64];
        const size_t ending = strlen(endings[i]);
        if (length < ending || length >= sizeof size) continue;
        if (strcmp(text + length - ending, endings[i]) != 0) continue;
        snprintf(size, sizeof size, "%.*sB", (int)(length - ending), text);
        return parse_size(size) / (endings[i][0] == 'B' ? 1 : 8);
    }
    return NAN;
}

size_text format_size(double bytes)
{
    int power = 0;
    for (; bytes >= 999.5 && power + 1 < UNITS; power++) bytes /= 1000;
    size_text out;
    snprintf(out.text, sizeof out.text, "%.3g %s", bytes, units[power]);
    return out;
}
