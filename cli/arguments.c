/* Reading a command's arguments, through getopt_long. */
#include "command.h"

#include <assert.h>
#include <errno.h>
#include <getopt.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

int usage_error(const command *c, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    fprintf(stderr, "moiety %s: ", c->name);
    vfprintf(stderr, format, args);
    fprintf(stderr, "\nSee `moiety %s --help`.\n", c->name);
    va_end(args);
    return EXIT_BAD_INPUT;
}

__attribute__((format(printf, 2, 3))) static int refuse(moiety_error *problem, const char *format,
                                                        ...)
{
    va_list args;
    va_start(args, format);
    vsnprintf(problem->message, sizeof problem->message, format, args);
    va_end(args);
    return EXIT_BAD_INPUT;
}

static int add_word(words *list, const char *word, int capacity, moiety_error *problem)
{
    if (!list->items) list->items = calloc((size_t)capacity, sizeof *list->items);
    if (!list->items) {
        *problem = (moiety_error){"out of memory"};
        return EXIT_FAILED;
    }
    list->items[list->count++] = word;
    return GO_ON;
}

static int read_value(const option *o, const char *text, int capacity, moiety_error *problem)
{
    if (o->list) return add_word(o->list, text, capacity, problem);
    if (o->text) {
        *o->text = text;
        return GO_ON;
    }
    char *end;
    errno = 0;
    const double value = o->integer ? (double)(*o->integer = strtoll(text, &end, 10))
                                    : (*o->number = strtod(text, &end));
    if (end != text && !*end && !errno && value >= o->least && value <= o->most) return GO_ON;
    return refuse(problem, "%s is '%s'; use a %snumber from %.10g to %.10g", o->name, text,
                  o->integer ? "whole " : "", o->least, o->most);
}

static bool spells(const char *argument, const char *name)
{
    const size_t length = strcspn(argument, "=");
    return name && strncmp(name, argument, length) == 0 && !name[length];
}

/* Returns the option that `argument` names in full, or NULL. getopt_long would also accept an
 * abbreviation, and read -output as `-o utput`, so that a typo could silently mean something. */
static const option *find_option(const option *options, const char *argument)
{
    for (const option *o = options; o->name; o++) {
        if (spells(argument, o->name) || spells(argument, o->short_name)) return o;
    }
    return NULL;
}

static int refuse_option(const option *options, const char *argument, moiety_error *problem)
{
    char known[256] = "";
    for (; options->name; options++)
        snprintf(known + strlen(known), sizeof known - strlen(known), "%s, ", options->name);
    const char *name = argument + strspn(argument, "-");
    char key[128];
    snprintf(key, sizeof key, "%.*s", (int)strcspn(name, "="), name);
    moiety_error advice;
    if (options->takes_overrides && moiety_run_suggest_key(key, &advice))
        return refuse(problem,
                      "unknown option %s; there are %s--help. A setting is written key=value; %s",
                      argument, known, advice.message);
    return refuse(problem, "unknown option %s; there are %s--help", argument, known);
}

/* `found` is what getopt_long returned for `argument`, which names the option `o`. */
static int apply_option(const option *o, const char *argument, int found, bool is_repeated,
                        int capacity, moiety_error *problem)
{
    const char *name = argument[1] == '-' ? o->name : o->short_name;
    if (is_repeated && !o->list) return refuse(problem, "%s is given twice; keep one", name);
    if (found == '?') return refuse(problem, "%s takes no value", name);
    if (found == ':') return refuse(problem, "%s needs a value", name);
    /* getopt_long keeps the = of -o=FILE in the value. */
    if (!o->flag) return read_value(o, optarg + (argument[2] == '='), capacity, problem);
    *o->flag = true;
    return GO_ON;
}

int parse_arguments(int argc, char **argv, const option *options, words *rest,
                    moiety_error *problem)
{
    enum { MAX_OPTIONS = 32, POSITIONAL = 1 };
    struct option long_options[MAX_OPTIONS + 1] = {{0}};
    bool given[MAX_OPTIONS] = {0};
    for (int i = 0; options[i].name; i++) {
        assert(i < MAX_OPTIONS);
        long_options[i] =
            (struct option){options[i].name + 2, options[i].flag ? no_argument : required_argument};
    }
    int outcome = GO_ON;
    optind = 0; /* Resets getopt_long: the Python package can run several commands in a process. */
    for (int next = 1; outcome == GO_ON && next < argc; next = optind) {
        /* "-" keeps the arguments in order, and ":" leaves the error messages to this file. */
        const int found = getopt_long(argc, argv, "-:o:", long_options, NULL);
        if (found == -1) break;
        const char *argument = argv[next];
        const option *o = find_option(options, argument);
        if (found == POSITIONAL) {
            outcome = add_word(rest, argument, argc, problem);
        } else if (strcmp(argument, "--help") == 0 || strcmp(argument, "-h") == 0) {
            refuse(problem, "it was asked for --help");
            outcome = EXIT_DONE;
        } else if (!o) {
            outcome = refuse_option(options, argument, problem);
        } else {
            outcome = apply_option(o, argument, found, given[o - options], argc, problem);
            given[o - options] = true;
        }
    }
    /* The arguments after "--". */
    for (int i = optind; outcome == GO_ON && i > 0 && i < argc; i++)
        outcome = add_word(rest, argv[i], argc, problem);
    return outcome;
}

int explain_usage(const command *c, int outcome, const moiety_error *problem)
{
    if (outcome == EXIT_DONE) fputs(c->help, stdout);
    if (outcome == EXIT_BAD_INPUT) usage_error(c, "%s", problem->message);
    if (outcome == EXIT_FAILED) report_no_memory();
    return outcome;
}

int read_arguments(const command *c, int argc, char **argv, const option *options, words *rest)
{
    moiety_error problem;
    return explain_usage(c, parse_arguments(argc, argv, options, rest, &problem), &problem);
}
