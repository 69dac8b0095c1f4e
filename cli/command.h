/* Declares what the subcommands share: their descriptor, option parsing and exit statuses. */
#pragma once

#include "formats/json.h"

#include <moiety/moiety.h>
#include <stdio.h>
#include <stdlib.h>

enum { EXIT_OK = 0, EXIT_FAILED = 1, EXIT_BAD_INPUT = 2 };

typedef struct {
    const char *name, *summary, *help;
    int (*run)(int argc, char **argv); /* argv[0] is the subcommand's name. */
} command;

extern const command train_command, eval_command, generate_command, chat_command, plan_command,
    preview_command, tokenize_command, inspect_command, diff_command, convert_command,
    report_command;

/* Runs a command line and returns the exit status. If `world` is set, `train` runs on that
 * communicator and closes it. Otherwise `train` joins the job of an MPI launcher, if there is
 * one. */
int run_command_line(int argc, char **argv, moiety_comm *world);

/* Runs `moiety train` on `world`, closes `world`, and returns the exit status. */
int train_with_comm(moiety_comm *world, int argc, char **argv);

/* A list of arguments. The strings are borrowed from argv, and `items` has capacity for all of
 * argv. */
typedef struct {
    const char **items;
    size_t count;
} string_list;

/* One command-line option. Set exactly one of the five pointers from `flag` to `number`; it
 * receives the option's value. */
typedef struct {
    const char *name;
    bool *flag;
    const char **text;
    string_list *list;
    int64_t *integer;
    double *number;
    const char *short_name; /* The only short option is "-o". NULL means none. */
    double min, max;        /* The valid range of `integer` or `number`. */
    /* A subcommand that accepts key=value overrides sets this on the last entry, whose name is
     * NULL. */
    bool accepts_overrides;
} option;

/* A function that returns an exit status returns NO_EXIT if the command should continue. */
enum { NO_EXIT = -1 };

/* Parses `--name value` and `--name=value`, and appends the other arguments to `positional`.
 * `options` ends with an entry whose name is NULL. Only a list option may be repeated.
 *
 * Returns NO_EXIT, or an exit status after it has printed the help or an error. In both cases, free
 * the `items` of every list. */
int parse_arguments_or_report(const command *c, int argc, char **argv, const option *options,
                              string_list *positional);

/* These split parse_arguments_or_report into parsing and printing, so that `train` can print on one
 * rank only. */
int parse_arguments(int argc, char **argv, const option *options, string_list *positional,
                    moiety_error *err);
int print_parse_result(const command *c, int exit_status, const moiety_error *err);

/* Each of these prints an error to stderr and returns the exit status. */
int usage_error(const command *c, const char *format, ...) __attribute__((format(printf, 2, 3)));
int report_failure(moiety_status status, const moiety_error *err);
int report_no_memory(void);

int exit_status_of(moiety_status failure);

/* Prints `value` as one line of JSON and releases it. Returns the exit status. */
int print_json(json_object *value);
