/* `moiety inspect` describes a model or a checkpoint, and verifies its checksums. */
#include "result.h"
#include "sizes.h"

#include <stdlib.h>
#include <string.h>

static const char help[] =
    "usage: moiety inspect PATH [--base MODEL] [--json]\n"
    "\n"
    "Describes a model, an adapter, a checkpoint or a safetensors file, and verifies a\n"
    "checkpoint's checksums. Given a run's output.dir, it uses the newest checkpoint.\n"
    "The exit status is 1 if the checkpoint is damaged.\n"
    "\n"
    "options:\n"
    "  --base MODEL   an adapter's base model, if it is not where the adapter says\n"
    "  --json         print the result as JSON, with the run's settings\n"
    "\n"
    "examples:\n"
    "  moiety inspect runs/first\n"
    "  moiety inspect runs/first/step-000500 --json\n";

static void print_heading(const json_object *result)
{
    const json_object *trainer = json_object_object_get(result, "trainer"),
                      *checkpoints = json_object_object_get(result, "checkpoints");
    const char *kind = string_field(result, "kind");
    printf("%s: %s", string_field(result, "path"),
           strcmp(kind, "file") == 0      ? "a safetensors file"
           : strcmp(kind, "model") == 0   ? "a model without trainer state"
           : strcmp(kind, "average") == 0 ? "the EMA weights of a checkpoint"
                                          : "a checkpoint");
    if (trainer)
        printf(" at step %lld of %lld, after %lld sequences (format %lld, numerics %lld)",
               integer_field(trainer, "step"), integer_field(trainer, "steps"),
               integer_field(trainer, "data_position"), integer_field(trainer, "format_version"),
               integer_field(trainer, "numerics_version"));
    putchar('\n');
    if (!checkpoints) return;
    fputs("checkpoints in the run: ", stdout);
    print_string_list(checkpoints);
    putchar('\n');
}

static void print_adapter(const json_object *adapter)
{
    if (!adapter) return;
    const char *base = string_field(adapter, "base"), *type = string_field(adapter, "trained_over");
    printf("a LoRA adapter for %s", *base ? base : "a base that it does not name");
    if (strcmp(type, "none") != 0) printf(", trained over %s experts", type);
    putchar('\n');
    if (!json_object_object_get(adapter, "rank")) return;
    printf("rank %lld, alpha %g, expert rank %lld, %lld trainable parameters\n",
           integer_field(adapter, "rank"), json_as_double(json_object_object_get(adapter, "alpha")),
           integer_field(adapter, "expert_rank"), integer_field(adapter, "trainable_parameters"));
}

static void print_model(const json_object *result)
{
    const bool has_labels = json_object_object_get(result, "num_labels");
    const long long outputs = integer_field(result, has_labels ? "num_labels" : "vocab_size");
    const char *kind = has_labels ? "classes" : "ids";
    if (json_object_object_get(result, "parameters") && integer_field(result, "experts") == 0)
        printf("%s: %lld dense layers of width %lld, %lld %s\n%lld parameters\n",
               string_field(result, "model_type"), integer_field(result, "layers"),
               integer_field(result, "width"), outputs, kind, integer_field(result, "parameters"));
    else if (json_object_object_get(result, "parameters"))
        printf("%s: %lld layers of width %lld, %lld of %lld experts per token, %lld %s\n"
               "%lld parameters, %lld of them active per token\n",
               string_field(result, "model_type"), integer_field(result, "layers"),
               integer_field(result, "width"), integer_field(result, "experts_per_token"),
               integer_field(result, "experts"), outputs, kind, integer_field(result, "parameters"),
               integer_field(result, "active_parameters"));
    if (string_field(result, "unusable"))
        printf("moiety cannot run it: %s\n", string_field(result, "unusable"));
}

static void print_parts(const json_object *parts)
{
    printf("\n%-16s %8s %14s %9s %6s  %s\n", "part", "tensors", "elements", "size", "files",
           "types");
    for (size_t i = 0; i < json_item_count(parts); i++) {
        const json_object *part = json_item(parts, i);
        printf("%-16s %8lld %14lld %9s %6lld ", string_field(part, "name"),
               integer_field(part, "tensors"), integer_field(part, "elements"),
               format_size((double)integer_field(part, "bytes")).text,
               integer_field(part, "files"));
        const char *type;
        const json_object *count;
        JSON_FOREACH (json_object_object_get(part, "types"), type, count) printf(" %s", type);
        putchar('\n');
    }
    putchar('\n');
}

static void print_checksum_status(const json_object *result)
{
    const json_object *damage = json_object_object_get(result, "damage");
    for (size_t i = 0; i < json_item_count(damage); i++) puts(json_as_string(json_item(damage, i)));
    if (json_item_count(damage)) return;
    if (integer_field(result, "checked_files"))
        printf("checksums: all match, for %lld file%s\n", integer_field(result, "checked_files"),
               integer_field(result, "checked_files") == 1 ? "" : "s");
    else
        puts("checksums: none to verify; only a checkpoint has them");
}

static int inspect(const char *path, const char *base, bool json)
{
    moiety_error err;
    char *text;
    json_object *result;
    progress_meter meter = progress_start("MB", 0, 0);
    const moiety_status status =
        moiety_inspect_with(&text, path, base, report_megabytes, &meter, &err);
    const int exit_status = parse_result(&result, status, text, &err, &meter, json);
    if (exit_status != NO_EXIT) return exit_status;
    if (!json) {
        print_heading(result);
        print_adapter(json_object_object_get(result, "adapter"));
        print_model(result);
        print_parts(json_object_object_get(result, "parts"));
        print_checksum_status(result);
    }
    const char *damage = json_as_string(json_item(json_object_object_get(result, "damage"), 0));
    fflush(stdout);
    if (damage)
        fprintf(stderr, "moiety: error: %s; restore it from a copy, or use an older checkpoint\n",
                damage);
    json_object_put(result);
    return damage ? EXIT_FAILED : EXIT_OK;
}

static int run(int argc, char **argv)
{
    bool json = false;
    string_list paths = {0};
    const char *base = NULL;
    const option options[] = {{"--base", .text = &base}, {"--json", .flag = &json}, {0}};
    int exit_status = parse_arguments_or_report(&inspect_command, argc, argv, options, &paths);
    if (exit_status == NO_EXIT)
        exit_status = paths.count == 1 ? inspect(paths.items[0], base, json)
                                       : usage_error(&inspect_command, "name one folder or file");
    free(paths.items);
    return exit_status;
}

const command inspect_command = {"inspect", "describe a model or a checkpoint, and verify it", help,
                                 run};
