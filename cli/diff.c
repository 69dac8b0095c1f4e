/* `moiety diff` compares the tensors of two models or checkpoints. */
#include "result.h"

#include <stdlib.h>

static const char help[] =
    "usage: moiety diff A B [--json]\n"
    "\n"
    "Compares two models, checkpoints or safetensors files, tensor by tensor. Reports the first\n"
    "tensor that differs, and the tensor that differs most. Optimizer moments and EMA weights are\n"
    "compared if both have them. Only values are compared, not dtypes or the split into files.\n"
    "The exit status is 1 if any tensor differs.\n"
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

static void print_value_mismatch(const json_object *difference)
{
    const json_object *values = json_object_object_get(difference, "values");
    const long long count = integer_field(difference, "differing_elements");
    printf("%lld element%s by up to ", count, count == 1 ? " differs," : "s differ,");
    print_value(json_object_object_get(difference, "largest_difference"));
    fputs(" at ", stdout);
    print_value(json_object_object_get(difference, "at"));
    for (size_t side = 0; side < 2; side++) {
        fputs(side ? " against " : ": ", stdout);
        print_value(json_item(values, side));
    }
}

static void print_shape_mismatch(const json_object *difference, const char *const *paths)
{
    printf("%s: ", string_field(difference, "differs_in"));
    for (size_t side = 0; side < 2; side++) {
        const json_object *t = json_item(json_object_object_get(difference, "tensors"), side);
        printf("%s%s", side ? ", and " : "", t ? string_field(t, "type") : "none");
        if (t) print_value(json_object_object_get(t, "shape"));
        printf(" in %s", paths[side]);
    }
}

static void print_result(const json_object *result, const char *const *paths)
{
    if (integer_field(result, "differing"))
        printf("%lld of %lld tensors differ\n", integer_field(result, "differing"),
               integer_field(result, "tensors"));
    else
        printf("all %lld tensors are the same\n", integer_field(result, "tensors"));
    static const char *const fields[] = {"first", "worst"};
    for (size_t i = 0; i < 2; i++) {
        const json_object *difference = json_object_object_get(result, fields[i]);
        if (!difference) continue;
        printf("%s: %s\n  ", fields[i], string_field(difference, "name"));
        if (json_object_object_get(difference, "values"))
            print_value_mismatch(difference);
        else
            print_shape_mismatch(difference, paths);
        putchar('\n');
    }
    for (size_t side = 0; side < 2; side++) {
        const json_object *parts = json_item(json_object_object_get(result, "not_compared"), side);
        if (json_item_count(parts) == 0) continue;
        printf("not compared, since only %s has them: ", paths[side]);
        print_string_list(parts);
        putchar('\n');
    }
}

static int compare(const char *const *paths, bool json)
{
    moiety_error err;
    char *text;
    json_object *result;
    progress_meter meter = progress_start("MB", 0, 0);
    const moiety_status status =
        moiety_diff(&text, paths[0], paths[1], report_megabytes, &meter, &err);
    const int exit_status = parse_result(&result, status, text, &err, &meter, json);
    if (exit_status != NO_EXIT) return exit_status;
    if (!json) print_result(result, paths);
    const bool same = integer_field(result, "differing") == 0;
    json_object_put(result);
    return same ? EXIT_OK : EXIT_FAILED;
}

static int run(int argc, char **argv)
{
    bool json = false;
    string_list paths = {0};
    const option options[] = {{"--json", .flag = &json}, {0}};
    int exit_status = parse_arguments_or_report(&diff_command, argc, argv, options, &paths);
    if (exit_status == NO_EXIT)
        exit_status = paths.count == 2 ? compare(paths.items, json)
                                       : usage_error(&diff_command, "name two folders or files");
    free(paths.items);
    return exit_status;
}

const command diff_command = {"diff", "compare two models or checkpoints, tensor by tensor", help,
                              run};
