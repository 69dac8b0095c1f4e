/* Parses a subcommand's options and positional arguments with getopt_long. */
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

__attribute__((format(printf, 2, 3))) static int set_usage_error(moiety_error *err,
                                                                 const char *format, ...)
{
    va_list args;
    va_start(args, format);
    vsnprintf(err->message, sizeof err->message, format, args);
    va_end(args);
    return EXIT_BAD_INPUT;
}

static int append_argument(string_list *list, const char *argument, int capacity, moiety_error *err)
{
    if (!list->items) list->items = calloc((size_t)capacity, sizeof *list->items);
    if (!list->items) {
        *err = (moiety_error){"out of memory"};
        return EXIT_FAILED;
    }
    list->items[list->count++] = argument;
    return NO_EXIT;
}

static int parse_value(const option *o, const char *text, int capacity, moiety_error *err)
{
    if (o->list) return append_argument(o->list, text, capacity, err);
    if (o->text) {
        *o->text = text;
        return NO_EXIT;
    }
    char *end;
    errno = 0;
    const double value = o->integer ? (double)(*o->integer = strtoll(text, &end, 10))
                                    : (*o->number = strtod(text, &end));
    if (end != text && !*end && !errno && value >= o->min && value <= o->max) return NO_EXIT;
    return set_usage_error(err, "%s is '%s'; use %s from %.10g to %.10g", o->name, text,
                           o->integer ? "an integer" : "a number", o->min, o->max);
}

static bool names_option(const char *argument, const char *name)
{
    const size_t length = strcspn(argument, "=");
    return name && strncmp(name, argument, length) == 0 && !name[length];
}

/* Returns the option that `argument` names in full, or NULL. getopt_long would also accept an
 * abbreviation, and read -output as `-o utput`, so that a typo could silently mean something. */
static const option *find_option(const option *options, const char *argument)
{
    for (const option *o = options; o->name; o++) {
        if (names_option(argument, o->name) || names_option(argument, o->short_name)) return o;
    }
    return NULL;
}

static int reject_unknown_option(const option *options, const char *argument, moiety_error *err)
{
    char known[512] = "";
    for (; options->name; options++)
        snprintf(known + strlen(known), sizeof known - strlen(known), "%s, ", options->name);
    const char *name = argument + strspn(argument, "-");
    char key[128];
    snprintf(key, sizeof key, "%.*s", (int)strcspn(name, "="), name);
    moiety_error suggestion;
    if (options->accepts_overrides && moiety_run_suggest_key(key, &suggestion))
        return set_usage_error(err,
                               "unknown option %s; the options are %s--help. Write a run file "
                               "setting as key=value; %s",
                               argument, known, suggestion.message);
    return set_usage_error(err, "unknown option %s; the options are %s--help", argument, known);
}

/* Stores the value of the option `o`, which `argument` names. */
static int apply_option(const option *o, const char *argument, int getopt_result, bool is_repeated,
                        int capacity, moiety_error *err)
{
    const char *name = argument[1] == '-' ? o->name : o->short_name;
    if (is_repeated && !o->list) return set_usage_error(err, "%s is given twice; keep one", name);
    if (getopt_result == '?') return set_usage_error(err, "%s takes no value", name);
    if (getopt_result == ':') return set_usage_error(err, "%s needs a value", name);
    /* getopt_long leaves the "=" of -o=FILE in the value, so this skips it. */
    if (!o->flag) return parse_value(o, optarg + (argument[2] == '='), capacity, err);
    *o->flag = true;
    return NO_EXIT;
}

int parse_arguments(int argc, char **argv, const option *options, string_list *positional,
                    moiety_error *err)
{
    enum { MAX_OPTIONS = 32, POSITIONAL = 1 };
    struct option long_options[MAX_OPTIONS + 1] = {{0}};
    bool given[MAX_OPTIONS] = {0};
    for (int i = 0; options[i].name; i++) {
        assert(i < MAX_OPTIONS);
        long_options[i] =
            (struct option){options[i].name + 2, options[i].flag ? no_argument : required_argument};
    }
    int exit_status = NO_EXIT;
    optind = 0; /* Resets getopt_long: the Python package can run several commands in a process. */
    for (int next = 1; exit_status == NO_EXIT && next < argc; next = optind) {
        /* "-" keeps the arguments in order, and ":" leaves the error messages to this file. */
        const int getopt_result = getopt_long(argc, argv, "-:o:", long_options, NULL);
        if (getopt_result == -1) break;
        const char *argument = argv[next];
        const option *o = find_option(options, argument);
        if (getopt_result == POSITIONAL) {
            exit_status = append_argument(positional, argument, argc, err);
        } else if (strcmp(argument, "--help") == 0 || strcmp(argument, "-h") == 0) {
            set_usage_error(err, "--help was given");
            exit_status = EXIT_OK;
        } else if (!o) {
            exit_status = reject_unknown_option(options, argument, err);
        } else {
            exit_status = apply_option(o, argument, getopt_result, given[o - options], argc, err);
            given[o - options] = true;
        }
    }
    /* Every argument after "--" is positional. */
    for (int i = optind; exit_status == NO_EXIT && i > 0 && i < argc; i++)
        exit_status = append_argument(positional, argv[i], argc, err);
    return exit_status;
}

int print_parse_result(const command *c, int exit_status, const moiety_error *err)
{
    if (exit_status == EXIT_OK) fputs(c->help, stdout);
    if (exit_status == EXIT_BAD_INPUT) usage_error(c, "%s", err->message);
    if (exit_status == EXIT_FAILED) report_no_memory();
    return exit_status;
}

int parse_arguments_or_report(const command *c, int argc, char **argv, const option *options,
                              string_list *positional)
{
    moiety_error err;
    return print_parse_result(c, parse_arguments(argc, argv, options, positional, &err), &err);
}
