/* Reports how the step time divides among the profile's sections, for `train --profile`. */
#include "profile.h"

#include <string.h>

json_object *profile_to_json(const moiety_trainer *trainer, int64_t steps)
{
    json_object *sections = json_object_new_object();
    const char *name;
    double seconds;
    for (size_t i = 0; (name = moiety_trainer_profile(trainer, i, &seconds)); i++) {
        if (seconds > 0)
            json_object_object_add(sections, name, json_object_new_double(seconds / (double)steps));
    }
    return sections;
}

/* Saving and validation are listed outside the percentages. The last step always includes both, so
 * they would dominate the profile of a short run. */
static bool is_listed_separately(const char *name)
{
    return strcmp(name, "saving") == 0 || strcmp(name, "validation") == 0;
}

static void print_row(const char *name, double seconds, double total)
{
    printf("%-32s %10.2f %6.1f%%\n", name, 1e3 * seconds, 100 * seconds / total);
}

void print_profile(json_object *sections, int64_t steps)
{
    if (steps == 0) {
        puts("no step was taken, so there is no profile");
        return;
    }
    const char *name;
    const json_object *seconds;
    double total = 0;
    JSON_FOREACH (sections, name, seconds) {
        if (!is_listed_separately(name)) total += json_as_double(seconds);
    }
    char heading[48];
    snprintf(heading, sizeof heading, "mean of %lld step%s", (long long)steps,
             steps > 1 ? "s" : "");
    printf("\n%-32s %10s %7s\n", heading, "ms", "share");
    JSON_FOREACH (sections, name, seconds) {
        if (!is_listed_separately(name)) print_row(name, json_as_double(seconds), total);
    }
    print_row("all", total, total);
    JSON_FOREACH (sections, name, seconds) {
        if (is_listed_separately(name))
            printf("outside the steps, %s took %.2f s in total\n", name,
                   json_as_double(seconds) * (double)steps);
    }
}
