/* moiety inspect */
#include "findings.h"
#include "sizes.h"

#include <stdlib.h>
#include <string.h>

static const char help[] =
    "usage: moiety inspect PATH [--json]\n"
    "\n"
    "Says what a model, a checkpoint or a safetensors file is and how large, and verifies a\n"
    "checkpoint's checksums. For a run's output.dir, it takes the newest checkpoint.\n"
    "The exit status is 1 if the checkpoint is damaged.\n"
    "\n"
    "options:\n"
    "  --json    print the result as JSON, with the run's settings\n"
    "\n"
    "examples:\n"
    "  moiety inspect runs/first\n"
    "  moiety inspect runs/first/step-000500 --json\n";

static void print_heading(const json_object *found)
{
    const json_object *trainer = json_object_object_get(found, "trainer"),
                      *others = json_object_object_get(found, "checkpoints");
    const char *kind = text_at(found, "kind");
    printf("%s: %s", text_at(found, "path"),
           strcmp(kind, "file") == 0      ? "a safetensors file"
           : strcmp(kind, "model") == 0   ? "a model without trainer state"
           : strcmp(kind, "average") == 0 ? "the weight average of a checkpoint"
                                          : "a checkpoint");
    if (trainer)
        printf(" at step %lld of %lld, after %lld sequences (format %lld, numerics %lld)",
               count_at(trainer, "step"), count_at(trainer, "steps"),
               count_at(trainer, "data_position"), count_at(trainer, "format_version"),
               count_at(trainer, "numerics_version"));
    putchar('\n');
    if (!others) return;
    fputs("the run has: ", stdout);
    print_words(others);
    putchar('\n');
}

static void print_model(const json_object *found)
{
    const bool classifies = json_object_object_get(found, "num_labels");
    const long long outputs = count_at(found, classifies ? "num_labels" : "vocab_size");
    const char *kind = classifies ? "classes" : "ids";
    if (json_object_object_get(found, "parameters") && count_at(found, "experts") == 0)
        printf("%s: %lld dense layers of width %lld, %lld %s\n%lld parameters\n",
               text_at(found, "model_type"), count_at(found, "layers"), count_at(found, "width"),
               outputs, kind, count_at(found, "parameters"));
    else if (json_object_object_get(found, "parameters"))
        printf("%s: %lld layers of width %lld, %lld of %lld experts for each token, %lld %s\n"
               "%lld parameters, %lld of them for each token\n",
               text_at(found, "model_type"), count_at(found, "layers"), count_at(found, "width"),
               count_at(found, "experts_per_token"), count_at(found, "experts"), outputs, kind,
               count_at(found, "parameters"), count_at(found, "active_parameters"));
    if (text_at(found, "unusable"))
        printf("moiety cannot run it: %s\n", text_at(found, "unusable"));
}

static void print_parts(const json_object *parts)
{
    printf("\n%-16s %8s %14s %9s %6s  %s\n", "part", "tensors", "elements", "size", "files",
           "types");
    for (size_t i = 0; i < json_item_count(parts); i++) {
        const json_object *part = json_item(parts, i);
        printf("%-16s %8lld %14lld %9s %6lld ", text_at(part, "name"), count_at(part, "tensors"),
               count_at(part, "elements"), show_size((double)count_at(part, "bytes")).text,
               count_at(part, "files"));
        const char *type;
        const json_object *count;
        JSON_FOREACH (json_object_object_get(part, "types"), type, count) printf(" %s", type);
        putchar('\n');
    }
    putchar('\n');
}

static void print_verdict(const json_object *found)
{
    const json_object *damage = json_object_object_get(found, "damage");
    for (size_t i = 0; i < json_item_count(damage); i++) puts(json_as_string(json_item(damage, i)));
    if (json_item_count(damage)) return;
    if (count_at(found, "checked_files"))
        printf("checksums: all match, for %lld file%s\n", count_at(found, "checked_files"),
               count_at(found, "checked_files") == 1 ? "" : "s");
    else
        puts("checksums: none to verify; only a checkpoint has them");
}

static int inspect(const char *path, bool json)
{
    moiety_error err;
    char *text;
    json_object *found;
    progress_meter meter = progress_start("MB", 0, 0);
    const moiety_status status = moiety_inspect(&text, path, show_megabytes, &meter, &err);
    const int outcome = take_findings(&found, status, text, &err, &meter, json);
    if (outcome != GO_ON) return outcome;
    if (!json) {
        print_heading(found);
        print_model(found);
        print_parts(json_object_object_get(found, "parts"));
        print_verdict(found);
    }
    const char *damage = json_as_string(json_item(json_object_object_get(found, "damage"), 0));
    fflush(stdout);
    if (damage)
        fprintf(stderr, "moiety: error: %s; restore it from a copy, or use an older checkpoint\n",
                damage);
    json_object_put(found);
    return damage ? EXIT_FAILED : EXIT_DONE;
}

static int run(int argc, char **argv)
{
    bool json = false;
    words paths = {0};
    const option options[] = {{"--json", .flag = &json}, {0}};
    int outcome = read_arguments(&inspect_command, argc, argv, options, &paths);
    if (outcome == GO_ON)
        outcome = paths.count == 1 ? inspect(paths.items[0], json)
                                   : usage_error(&inspect_command, "name one folder or file");
    free(paths.items);
    return outcome;
}

const command inspect_command = {"inspect", "describe a model or a checkpoint, and verify it", help,
                                 run};
