/* What `train --profile` prints. */
#include "breakdown.h"

#include <string.h>

json_object *breakdown_of(const moiety_trainer *trainer, int64_t steps)
{
    json_object *parts = json_object_new_object();
    const char *name;
    double seconds;
    for (size_t i = 0; (name = moiety_trainer_profile(trainer, i, &seconds)); i++) {
        if (seconds > 0)
            json_object_object_add(parts, name, json_object_new_double(seconds / (double)steps));
    }
    return parts;
}

/* The last step always has these, so in a short run they would swamp the shares. */
static bool is_occasional(const char *name)
{
    return strcmp(name, "saving") == 0 || strcmp(name, "validation") == 0;
}

static void print_row(const char *name, double seconds, double total)
{
    printf("%-32s %10.2f %6.1f%%\n", name, 1e3 * seconds, 100 * seconds / total);
}

void print_breakdown(json_object *parts, int64_t steps)
{
    if (steps == 0) {
        puts("no step was taken, so there is no profile");
        return;
    }
    const char *name;
    const json_object *seconds;
    double total = 0;
    JSON_FOREACH (parts, name, seconds) {
        if (!is_occasional(name)) total += json_as_double(seconds);
    }
    char heading[48];
    snprintf(heading, sizeof heading, "mean of %lld step%s", (long long)steps,
             steps > 1 ? "s" : "");
    printf("\n%-32s %10s %7s\n", heading, "ms", "share");
    JSON_FOREACH (parts, name, seconds) {
        if (!is_occasional(name)) print_row(name, json_as_double(seconds), total);
    }
    print_row("all", total, total);
    JSON_FOREACH (parts, name, seconds) {
        if (is_occasional(name))
            printf("besides, %s took %.2f s in all\n", name,
                   json_as_double(seconds) * (double)steps);
    }
}
