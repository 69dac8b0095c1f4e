/* `moiety report` plots the metrics of runs on one HTML page. */
#include "result.h"

#include <stdlib.h>

static const char help[] =
    "usage: moiety report DIR... [-o FILE] [--json]\n"
    "\n"
    "Plots runs on one self-contained HTML page: losses, learning rate, gradient norm,\n"
    "throughput, dropped tokens, and each expert's load over time. Several runs are overlaid.\n"
    "A DIR is a run's output.dir, or its metrics.jsonl. The run may still be in progress.\n"
    "\n"
    "options:\n"
    "  -o, --output FILE    the page to write (default: report.html)\n"
    "  --json               print the result as JSON\n"
    "\n"
    "examples:\n"
    "  moiety report runs/first\n"
    "  moiety report runs/* -o all.html\n";

static void print_warnings(const json_object *run)
{
    const long long bad = integer_field(run, "bad_lines");
    const size_t dead = json_item_count(json_object_object_get(run, "dead_experts"));
    if (bad)
        fprintf(stderr,
                "moiety: %s: skipped %lld of the log's lines, from line %lld on, that are "
                "damaged or out of order\n",
                string_field(run, "path"), bad, integer_field(run, "first_bad_line"));
    if (dead)
        fprintf(stderr, "moiety: warning: %s has %zu dead expert%s\n", string_field(run, "path"),
                dead, dead == 1 ? "" : "s");
}

static int plot(const string_list *runs, const char *output, bool json)
{
    moiety_error err;
    char *text;
    json_object *result;
    progress_meter meter = progress_start("MB", 0, 0);
    const moiety_status status =
        moiety_report(&text, runs->items, runs->count, output, report_megabytes, &meter, &err);
    const int exit_status = parse_result(&result, status, text, &err, &meter, json);
    if (exit_status != NO_EXIT) return exit_status;
    const json_object *left_out = json_object_object_get(result, "left_out");
    const json_object *plotted = json_object_object_get(result, "runs");
    for (size_t i = 0; i < json_item_count(left_out); i++)
        fprintf(stderr, "moiety: left out: %s\n", json_as_string(json_item(left_out, i)));
    for (size_t i = 0; i < json_item_count(plotted); i++) print_warnings(json_item(plotted, i));
    if (!json) puts(output);
    json_object_put(result);
    return EXIT_OK;
}

static int run(int argc, char **argv)
{
    bool json = false;
    const char *output = "report.html";
    string_list runs = {0};
    const option options[] = {
        {"--output", .text = &output, .short_name = "-o"}, {"--json", .flag = &json}, {0}};
    int exit_status = parse_arguments_or_report(&report_command, argc, argv, options, &runs);
    if (exit_status == NO_EXIT)
        exit_status = runs.count ? plot(&runs, output, json)
                                 : usage_error(&report_command, "name a run's output folder");
    free(runs.items);
    return exit_status;
}

const command report_command = {"report", "plot runs on one HTML page", help, run};
