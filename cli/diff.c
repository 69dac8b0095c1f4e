/* moiety diff */
#include "findings.h"

#include <stdlib.h>

static const char help[] =
    "usage: moiety diff A B [--json]\n"
    "\n"
    "Compares two models, checkpoints or safetensors files, tensor by tensor, and names the first\n"
    "and the worst that differ. Moments and averages are compared where both have them. Only the\n"
    "values count, not their type or their files. The exit status is 1 if any differ.\n"
    "\n"
    "options:\n"
    "  --json    print the result as JSON\n"
    "\n"
    "examples:\n"
    "  moiety diff runs/one runs/eight\n"
    "  moiety diff runs/first/latest runs/first/latest/ema\n";

static void print_value(const json_object *value)
{
    if (json_object_is_type(value, json_type_string))
        fputs(json_as_string(value), stdout);
    else if (json_object_is_type(value, json_type_double))
        printf("%.9g", json_as_double(value));
    else
        fputs(json_quote(value).text, stdout);
}

static void print_values(const json_object *d)
{
    const json_object *values = json_object_object_get(d, "values");
    const long long count = count_at(d, "differing_elements");
    printf("%lld element%s by up to ", count, count == 1 ? " differs," : "s differ,");
    print_value(json_object_object_get(d, "largest_difference"));
    fputs(" at ", stdout);
    print_value(json_object_object_get(d, "at"));
    for (size_t side = 0; side < 2; side++) {
        fputs(side ? " against " : ": ", stdout);
        print_value(json_item(values, side));
    }
}

static void print_forms(const json_object *d, const char *const *paths)
{
    printf("%s: ", text_at(d, "differs_in"));
    for (size_t side = 0; side < 2; side++) {
        const json_object *t = json_item(json_object_object_get(d, "tensors"), side);
        printf("%s%s", side ? ", and " : "", t ? text_at(t, "type") : "none");
        if (t) print_value(json_object_object_get(t, "shape"));
        printf(" in %s", paths[side]);
    }
}

static void print_findings(const json_object *found, const char *const *paths)
{
    if (count_at(found, "differing"))
        printf("%lld of %lld tensors differ\n", count_at(found, "differing"),
               count_at(found, "tensors"));
    else
        printf("all %lld tensors are the same\n", count_at(found, "tensors"));
    static const char *const picks[] = {"first", "worst"};
    for (size_t i = 0; i < 2; i++) {
        const json_object *d = json_object_object_get(found, picks[i]);
        if (!d) continue;
        printf("%s: %s\n  ", picks[i], text_at(d, "name"));
        if (json_object_object_get(d, "values"))
            print_values(d);
        else
            print_forms(d, paths);
        putchar('\n');
    }
    for (size_t side = 0; side < 2; side++) {
        const json_object *parts = json_item(json_object_object_get(found, "not_compared"), side);
        if (json_item_count(parts) == 0) continue;
        printf("not compared, since only %s has them: ", paths[side]);
        print_words(parts);
        putchar('\n');
    }
}

static int compare(const char *const *paths, bool json)
{
    moiety_error err;
    char *text;
    json_object *found;
    progress_meter meter = progress_start("MB", 0, 0);
    const moiety_status status =
        moiety_diff(&text, paths[0], paths[1], show_megabytes, &meter, &err);
    const int outcome = take_findings(&found, status, text, &err, &meter, json);
    if (outcome != GO_ON) return outcome;
    if (!json) print_findings(found, paths);
    const bool same = count_at(found, "differing") == 0;
    json_object_put(found);
    return same ? EXIT_DONE : EXIT_FAILED;
}

static int run(int argc, char **argv)
{
    bool json = false;
    words paths = {0};
    const option options[] = {{"--json", .flag = &json}, {0}};
    int outcome = read_arguments(&diff_command, argc, argv, options, &paths);
    if (outcome == GO_ON)
        outcome = paths.count == 2 ? compare(paths.items, json)
                                   : usage_error(&diff_command, "name two folders or files");
    free(paths.items);
    return outcome;
}

const command diff_command = {"diff", "compare two models or checkpoints, tensor by tensor", help,
                              run};
