/* Reading a command's arguments. */
#include "command.h"

#include <errno.h>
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

static int add_word(words *list, const char *word, int room, moiety_error *problem)
{
    if (!list->items) list->items = calloc((size_t)room, sizeof *list->items);
    if (!list->items) {
        *problem = (moiety_error){"out of memory"};
        return EXIT_FAILED;
    }
    list->items[list->count++] = word;
    return GO_ON;
}

static int read_value(const option *o, const char *text, int room, moiety_error *problem)
{
    if (o->list) return add_word(o->list, text, room, problem);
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

static const option *find_option(const option *options, const char *argument)
{
    const size_t length = strcspn(argument, "=");
    for (; options->name; options++) {
        if (strncmp(options->name, argument, length) == 0 && !options->name[length]) return options;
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

/* One bit for each variable, so that -o and --output share theirs. A list may repeat: it has none.
 */
static uint64_t option_bit(const option *options, const option *o)
{
    const option *first = options;
    while (first->flag != o->flag || first->text != o->text || first->integer != o->integer ||
           first->number != o->number)
        first++;
    return o->list ? 0 : (uint64_t)1 << (first - options);
}

int parse_arguments(int argc, char **argv, const option *options, words *rest,
                    moiety_error *problem)
{
    int outcome = GO_ON;
    bool only_words = false;
    uint64_t given = 0;
    for (int i = 1; outcome == GO_ON && i < argc; i++) {
        const char *argument = argv[i], *equals = strchr(argument, '=');
        const option *o = find_option(options, argument);
        if (only_words || argument[0] != '-') {
            outcome = add_word(rest, argument, argc, problem);
        } else if (strcmp(argument, "--") == 0) {
            only_words = true;
        } else if (strcmp(argument, "--help") == 0 || strcmp(argument, "-h") == 0) {
            refuse(problem, "it was asked for --help");
            outcome = EXIT_DONE;
        } else if (!o) {
            outcome = refuse_option(options, argument, problem);
        } else if (given & option_bit(options, o)) {
            outcome = refuse(problem, "%s is given twice; keep one", o->name);
        } else if (o->flag) {
            *o->flag = true;
            if (equals) outcome = refuse(problem, "%s takes no value", o->name);
        } else if (equals || i + 1 < argc) {
            outcome = read_value(o, equals ? equals + 1 : argv[++i], argc, problem);
        } else {
            outcome = refuse(problem, "%s needs a value", o->name);
        }
        if (o && !only_words) given |= option_bit(options, o);
    }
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
