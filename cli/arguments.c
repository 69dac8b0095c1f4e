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

static int add_word(words *list, const char *word, int room)
{
    if (!list->items) list->items = calloc((size_t)room, sizeof *list->items);
    if (!list->items) return report_failure(MOIETY_NO_MEMORY, &(moiety_error){"out of memory"});
    list->items[list->count++] = word;
    return GO_ON;
}

static int read_value(const command *c, const option *o, const char *text, int room)
{
    if (o->list) return add_word(o->list, text, room);
    if (o->text) {
        *o->text = text;
        return GO_ON;
    }
    char *end;
    errno = 0;
    const double value = o->integer ? (double)(*o->integer = strtoll(text, &end, 10))
                                    : (*o->number = strtod(text, &end));
    if (end != text && !*end && !errno && value >= o->least && value <= o->most) return GO_ON;
    return usage_error(c, "%s is '%s'; use a %snumber from %.10g to %.10g", o->name, text,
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

static int refuse_option(const command *c, const option *options, const char *argument)
{
    char known[256] = "";
    for (; options->name; options++)
        snprintf(known + strlen(known), sizeof known - strlen(known), "%s, ", options->name);
    return usage_error(c, "unknown option %s; there are %s--help", argument, known);
}

int read_arguments(const command *c, int argc, char **argv, const option *options, words *rest)
{
    int outcome = GO_ON;
    bool only_words = false;
    for (int i = 1; outcome == GO_ON && i < argc; i++) {
        const char *argument = argv[i], *equals = strchr(argument, '=');
        const option *o = find_option(options, argument);
        if (only_words || argument[0] != '-') {
            outcome = add_word(rest, argument, argc);
        } else if (strcmp(argument, "--") == 0) {
            only_words = true;
        } else if (strcmp(argument, "--help") == 0 || strcmp(argument, "-h") == 0) {
            fputs(c->help, stdout);
            outcome = EXIT_DONE;
        } else if (!o) {
            outcome = refuse_option(c, options, argument);
        } else if (o->flag) {
            *o->flag = true;
            if (equals) outcome = usage_error(c, "%s takes no value", o->name);
        } else if (equals || i + 1 < argc) {
            outcome = read_value(c, o, equals ? equals + 1 : argv[++i], argc);
        } else {
            outcome = usage_error(c, "%s needs a value", o->name);
        }
    }
    return outcome;
}
