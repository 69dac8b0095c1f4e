/* `moiety plan` lists the memory, communication and time of each layout, and recommends one. */
#include "command.h"
#include "sizes.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

static const char help[] =
    "usage: moiety plan RUN.yaml [key=value ...] [--ranks N] [--memory SIZE] [options]\n"
    "\n"
    "Lists the memory, communication and time of each layout, and recommends one. If none fits, "
    "it\n"
    "gives overrides that would make the run fit. It does not load the model.\n"
    "\n"
    "options:\n"
    "  --ranks N       the number of processes in the job (default: one, on this machine)\n"
    "  --memory SIZE   the memory per rank, such as 80GB or 512MiB (default: no limit with\n"
    "                  --ranks, and otherwise what is free here)\n"
    "  --ranks-per-node N\n"
    "                  how many consecutive ranks share a node (default: 8 GPUs, or all CPU "
    "ranks)\n"
    "  --intra-node-bandwidth RATE\n"
    "                  of each rank within its node (default: 300GB/s on GPUs, 10GB/s on CPUs)\n"
    "  --inter-node-bandwidth RATE\n"
    "                  of each whole node (default: 800Gbit/s on GPUs, 25Gbit/s on CPUs)\n"
    "  --tflops X      the TFLOP/s that a rank sustains (default: measured on this machine)\n"
    "  --json          print the result as JSON, with sizes in bytes\n"
    "\n"
    "columns (each is the maximum over the ranks):\n"
    "  memory          weights + gradients + optimizer + activations + the program itself\n"
    "  worst routing   the extra memory if every token is routed to one rank's experts\n"
    "  sent            the bytes sent per step\n"
    "  network         the bytes that a node sends to other nodes per step\n"
    "  waiting         the fraction of a step that is communication which nothing overlaps\n"
    "  bubble          the fraction of a step in which a pipeline stage is idle\n"
    "  time            a rough estimate of the step time, relative to the fastest layout\n"
    "  hours           a rough estimate of the whole run, from the ranks' speed\n"
    "\n"
    "examples:\n"
    "  moiety plan run.yaml\n"
    "  moiety plan run.yaml --ranks 8\n"
    "  moiety plan run.yaml train.micro_batch=1 --ranks 80 --memory 64GB\n"
    "  moiety plan run.yaml --ranks 64 --ranks-per-node 4 --inter-node-bandwidth 100Gbit/s\n";

typedef enum { COUNT, FLAG, BYTES, FRACTION, RATIO } column_kind;

static const struct {
    const char *name, *heading;
    column_kind kind;
    int width; /* A column of width 0 appears only in the JSON. */
} columns[] = {{"dp", "dp", COUNT, 4},
               {"ep", "ep", COUNT, 4},
               {"pp", "pp", COUNT, 4},
               {"zero", "zero", COUNT, 5},
               {"recompute", "recompute", FLAG, 10},
               {"weights", "weights", BYTES, 10},
               {"gradients", "gradients", BYTES, 10},
               {"optimizer", "optimizer", BYTES, 10},
               {"activations", "activations", BYTES, 12},
               {"other", "", BYTES, 0},
               {"memory", "memory", BYTES, 10},
               {"worst_routing", "worst routing", BYTES, 14},
               {"sent", "sent", BYTES, 10},
               {"network", "network", BYTES, 10},
               {"network_total", "", BYTES, 0},
               {"waiting", "waiting", FRACTION, 8},
               {"bubble", "bubble", FRACTION, 7},
               {"time", "time", RATIO, 7},
               {"step_seconds", "", RATIO, 0},
               {"hours", "hours", RATIO, 9}};
enum { COLUMNS = sizeof columns / sizeof *columns };

typedef struct {
    char text[32];
} cell;

static cell format_cell(column_kind kind, double value)
{
    cell c;
    if (kind == BYTES) snprintf(c.text, sizeof c.text, "%s", format_size(value).text);
    if (kind == COUNT) snprintf(c.text, sizeof c.text, "%.0f", value);
    if (kind == FLAG) snprintf(c.text, sizeof c.text, "%s", value != 0 ? "true" : "false");
    if (kind == FRACTION) snprintf(c.text, sizeof c.text, "%.0f%%", 100 * value);
    if (kind == RATIO) snprintf(c.text, sizeof c.text, "%.2f", value);
    return isnan(value) ? (cell){"?"} : c;
}

static json_object *layout_as_json(const moiety_plan *plan, size_t index)
{
    json_object *object = json_object_new_object();
    for (size_t i = 0; i < COLUMNS; i++) {
        const double value = moiety_plan_value(plan, index, columns[i].name);
        const column_kind kind = columns[i].kind;
        json_object *field = isnan(value)   ? NULL
                             : kind == FLAG ? json_object_new_boolean(value != 0)
                             : (kind == COUNT || kind == BYTES) && value < 0x1p62
                                 ? json_object_new_int64(llround(value))
                                 : json_object_new_double(value);
        json_object_object_add(object, columns[i].name, field);
    }
    return object;
}

static json_object *cluster_as_json(const moiety_plan *plan)
{
    const char *const counts[] = {"nodes", "ranks_per_node"};
    const char *const rates[] = {"intra_node_bandwidth", "inter_node_bandwidth", "flops"};
    json_object *object = json_object_new_object();
    for (size_t i = 0; i < sizeof counts / sizeof *counts; i++)
        json_object_object_add(
            object, counts[i],
            json_object_new_int64(llround(moiety_plan_value(plan, 0, counts[i]))));
    for (size_t i = 0; i < sizeof rates / sizeof *rates; i++)
        json_object_object_add(object, rates[i],
                               json_object_new_double(moiety_plan_value(plan, 0, rates[i])));
    return object;
}

static int print_as_json(const moiety_plan *plan, int64_t ranks, size_t best)
{
    json_object *layouts = json_object_new_array();
    for (size_t i = 0; i < moiety_plan_layout_count(plan); i++)
        json_object_array_add(layouts, layout_as_json(plan, i));
    json_object *recommended =
        best < moiety_plan_layout_count(plan) ? layout_as_json(plan, best) : NULL;
    const char *advice = moiety_plan_advice(plan);
    return print_json(JSON_OBJECT({"ranks", json_object_new_int64(ranks ? ranks : 1)},
                                  {"cluster", cluster_as_json(plan)},
                                  {"advice", advice ? json_object_new_string(advice) : NULL},
                                  {"recommended", recommended}, {"layouts", layouts}));
}

static bool is_in_table(const moiety_plan *plan, size_t column, bool is_alone)
{
    if (strcmp(columns[column].name, "network") == 0)
        return moiety_plan_value(plan, 0, "nodes") > 1;
    return columns[column].width && !(is_alone && strcmp(columns[column].name, "waiting") == 0);
}

/* In a single process, all ZeRO stages are alike. */
static void print_table(const moiety_plan *plan, size_t best, bool is_alone)
{
    for (size_t i = 0; i < COLUMNS; i++) {
        if (is_in_table(plan, i, is_alone)) printf("%*s", columns[i].width, columns[i].heading);
    }
    putchar('\n');
    for (size_t row = 0; row < moiety_plan_layout_count(plan); row++) {
        const bool shards =
            moiety_plan_value(plan, row, "zero") > moiety_plan_value(plan, 0, "zero");
        if (is_alone && row != best && shards) continue;
        for (size_t i = 0; i < COLUMNS; i++) {
            const cell c =
                format_cell(columns[i].kind, moiety_plan_value(plan, row, columns[i].name));
            if (is_in_table(plan, i, is_alone)) printf(" %*s", columns[i].width - 1, c.text);
        }
        puts(row == best ? "  <-" : "");
    }
}

static void print_cluster(const moiety_plan *plan)
{
    const double nodes = moiety_plan_value(plan, 0, "nodes");
    printf("\nThe times assume %.3g TFLOP/s and %s/s within a node for each rank",
           moiety_plan_value(plan, 0, "flops") / 1e12,
           format_size(moiety_plan_value(plan, 0, "intra_node_bandwidth")).text);
    if (nodes > 1)
        printf(", and %.0f nodes of up to %.0f ranks with %s/s each to the network.\n", nodes,
               moiety_plan_value(plan, 0, "ranks_per_node"),
               format_size(moiety_plan_value(plan, 0, "inter_node_bandwidth")).text);
    else
        puts(", and one node.");
}

static void print_duration(const moiety_plan *plan, size_t best, bool is_measured)
{
    const double seconds = moiety_plan_value(plan, best, "step_seconds"),
                 hours = moiety_plan_value(plan, best, "hours");
    if (isnan(seconds)) return;
    printf("At %s speed, a step takes roughly %.*f s", is_measured ? "this machine's" : "that",
           seconds < 1 ? 3 : seconds < 10, seconds);
    if (hours >= 1) printf(", and the run %.1f hours", hours);
    if (hours < 1) printf(", and the run %.2g minutes", 60 * hours);
    puts(".");
}

static void print_recommendation(const moiety_plan *plan, size_t best)
{
    const double available = moiety_plan_value(plan, 0, "available"),
                 memory_limit = isinf(available) ? 0 : available;
    if (best == moiety_plan_layout_count(plan)) {
        double smallest = INFINITY;
        for (size_t i = 0; i < best; i++)
            smallest = fmin(smallest, moiety_plan_value(plan, i, "memory"));
        printf("\nNo layout fits in %s: the smallest needs %s. ",
               format_cell(BYTES, memory_limit).text, format_cell(BYTES, smallest).text);
        if (moiety_plan_advice(plan))
            printf("It fits with the overrides on any one of these lines:\n%s\n",
                   moiety_plan_advice(plan));
        else
            puts("Use more ranks, a smaller model, or a lower data.seq_len.");
        return;
    }
    const double memory = moiety_plan_value(plan, best, "memory");
    const double worst = memory + moiety_plan_value(plan, best, "worst_routing");
    printf("\nRecommended%s%s: parallel.ep=%.0f parallel.pp=%.0f parallel.zero=%.0f "
           "parallel.recompute=%s\nA rank needs %s",
           memory_limit > 0 ? " for " : ", with no --memory given",
           memory_limit > 0 ? format_cell(BYTES, memory_limit).text : "",
           moiety_plan_value(plan, best, "ep"), moiety_plan_value(plan, best, "pp"),
           moiety_plan_value(plan, best, "zero"),
           format_cell(FLAG, moiety_plan_value(plan, best, "recompute")).text,
           format_cell(BYTES, memory).text);
    if (worst > memory)
        printf(", or %s with the worst routing%s", format_cell(BYTES, worst).text,
               memory_limit > 0 && worst > memory_limit ? ", for which no layout has enough memory"
                                                        : "");
    puts(".");
}

static int make_plan(const string_list *positional, const moiety_plan_options *options, bool json)
{
    moiety_error err;
    moiety_run *run;
    moiety_plan *plan = NULL;
    moiety_status status = moiety_run_load(&run, positional->items[0], positional->items + 1,
                                           positional->count - 1, &err);
    if (!status) status = moiety_plan_make_with(&plan, run, options, &err);
    moiety_run_free(run);
    if (status) return report_failure(status, &err);

    for (size_t i = 0; moiety_plan_note(plan, i); i++)
        fprintf(stderr, "moiety: %s\n", moiety_plan_note(plan, i));
    size_t best = 0;
    while (moiety_plan_value(plan, best, "recommended") == 0) best++;
    const int exit_status = json ? print_as_json(plan, options->ranks, best) : EXIT_OK;
    if (!json) {
        print_table(plan, best, options->ranks == 0);
        if (options->ranks > 1) print_cluster(plan);
        print_recommendation(plan, best);
        print_duration(plan, best, options->flops == 0);
    }
    moiety_plan_free(plan);
    return exit_status;
}

/* Leaves `*bandwidth` alone if `text` is NULL. */
static int read_bandwidth(double *bandwidth, const char *flag, const char *text)
{
    if (text) *bandwidth = parse_bandwidth(text);
    if (!isnan(*bandwidth)) return NO_EXIT;
    return usage_error(&plan_command, "%s is '%s'; use a rate such as 50GB/s or 400Gbit/s", flag,
                       text);
}

static int run(int argc, char **argv)
{
    bool json = false;
    int64_t ranks = 0, ranks_per_node = 0;
    double tflops = 0;
    const char *memory = NULL, *intra_node = NULL, *inter_node = NULL;
    string_list positional = {0};
    const option options[] = {
        {"--ranks", .integer = &ranks, .min = 1, .max = 1 << 20},
        {"--memory", .text = &memory},
        {"--ranks-per-node", .integer = &ranks_per_node, .min = 1, .max = 1 << 20},
        {"--intra-node-bandwidth", .text = &intra_node},
        {"--inter-node-bandwidth", .text = &inter_node},
        {"--tflops", .number = &tflops, .min = 0.001, .max = 1e6},
        {"--json", .flag = &json},
        {.accepts_overrides = true}};
    int exit_status = parse_arguments_or_report(&plan_command, argc, argv, options, &positional);
    moiety_plan_options wanted = {.ranks = (int)ranks,
                                  .memory = memory ? parse_size(memory) : 0,
                                  .estimates_hours = true,
                                  .ranks_per_node = (int)ranks_per_node,
                                  .flops = tflops * 1e12};
    if (exit_status == NO_EXIT && positional.count == 0)
        exit_status = usage_error(&plan_command, "name a run file");
    if (exit_status == NO_EXIT && isnan(wanted.memory))
        exit_status = usage_error(&plan_command,
                                  "--memory is '%s'; use a size such as 80GB or 512MiB", memory);
    if (exit_status == NO_EXIT && !ranks && (ranks_per_node || intra_node || inter_node))
        exit_status =
            usage_error(&plan_command, "one process has no nodes or bandwidths; add --ranks");
    if (exit_status == NO_EXIT)
        exit_status =
            read_bandwidth(&wanted.intra_node_bandwidth, "--intra-node-bandwidth", intra_node);
    if (exit_status == NO_EXIT)
        exit_status =
            read_bandwidth(&wanted.inter_node_bandwidth, "--inter-node-bandwidth", inter_node);
    if (exit_status == NO_EXIT) exit_status = make_plan(&positional, &wanted, json);
    free(positional.items);
    return exit_status;
}

const command plan_command = {"plan", "estimate a run's memory and hours, and compare its layouts",
                              help, run};
