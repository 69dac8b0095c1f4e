/* What the commands share: how they are described, how their arguments are read, how they end. */
#pragma once

#include "formats/json.h"

#include <moiety/moiety.h>
#include <stdio.h>
#include <stdlib.h>

enum { EXIT_DONE = 0, EXIT_FAILED = 1, EXIT_BAD_INPUT = 2 };

typedef struct {
    const char *name, *summary, *help;
    int (*run)(int argc, char **argv); /* argv[0] is the command's name */
} command;

extern const command train_command, eval_command, generate_command, plan_command, tokenize_command,
    inspect_command, diff_command, convert_command, report_command;

/* Runs a whole command line, and returns the exit status. With a `world`, `train` runs on that and
 * closes it; without, it looks for a launcher. */
int run_command_line(int argc, char **argv, moiety_comm *world);
int train_in(moiety_comm *world, int argc, char **argv);

/* A list of arguments, with room for all that there are. */
typedef struct {
    const char **items;
    size_t count;
} words;

/* Exactly one of the pointers is set; it receives the option's value. */
typedef struct {
    const char *name;
    bool *flag;
    const char **text;
    words *list;
    int64_t *integer;
    double *number;
    const char *short_name; /* "-o", or NULL */
    double least, most;     /* of an integer or a number */
    bool takes_overrides;   /* on the entry that ends the options: the command reads a run file */
} option;

enum { GO_ON = -1 };

/* Reads `--name value` and `--name=value`, and adds the other arguments to `rest`. `options` ends
 * with a NULL name. Only a list may be given twice. Returns GO_ON, or the exit status once it has
 * printed help or an error. Free the `items` of every list either way. */
int read_arguments(const command *c, int argc, char **argv, const option *options, words *rest);

/* The two halves of read_arguments, for a command that has to choose which rank prints. */
int parse_arguments(int argc, char **argv, const option *options, words *rest,
                    moiety_error *problem);
int explain_usage(const command *c, int outcome, const moiety_error *problem);

/* Each prints to stderr and returns the exit status. */
int usage_error(const command *c, const char *format, ...) __attribute__((format(printf, 2, 3)));
int report_failure(moiety_status status, const moiety_error *err);
int report_no_memory(void);

int exit_status_of(moiety_status failure);

/* Prints one line and releases the value. Returns the exit status. */
int print_json(json_object *value);
