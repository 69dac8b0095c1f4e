/* `moiety tokenize` converts text files to a .npy file of token ids. */
#include "result.h"

#include <stdlib.h>

static const char help[] =
    "usage: moiety tokenize --tokenizer T FILE... -o OUT.npy [--columns MAP] [--threads N] "
    "[--json]\n"
    "\n"
    "Writes the concatenated token ids of the files to one NumPy file. A FILE is text, or records\n"
    "with a \"text\" column as JSON, Parquet, Arrow or CSV. It may be a folder or a quoted glob.\n"
    "\n"
    "options:\n"
    "  --tokenizer T        a tokenizer.json, its folder, or bytes\n"
    "  -o, --output FILE    the .npy file to write\n"
    "  --columns MAP        the records' name for the text, such as '{text: content}'\n"
    "  --threads N          the number of threads (default: one per core)\n"
    "  --json               print the result as JSON\n"
    "\n"
    "examples:\n"
    "  moiety tokenize --tokenizer models/mixtral book.txt -o book.npy\n"
    "  moiety tokenize --tokenizer tokenizer.json 'corpus/*.jsonl.zst' -o corpus.npy\n";

typedef struct {
    const char *tokenizer, *output, *columns;
    string_list files;
    int64_t threads;
    bool json;
} command_options;

static int tokenize(const command_options *opts)
{
    moiety_error err;
    char *text;
    json_object *result;
    progress_meter meter = progress_start("MB", 0, 0);
    const moiety_data_options options = {
        .columns = opts->columns, .progress = report_megabytes, .note = print_note, .user = &meter};
    const moiety_status status =
        moiety_tokenize_with(&text, opts->tokenizer, opts->files.items, opts->files.count,
                             opts->output, (int)opts->threads, &options, &err);
    const int exit_status = parse_result(&result, status, text, &err, &meter, opts->json);
    if (exit_status != NO_EXIT) return exit_status;
    if (!opts->json)
        printf("%s: %lld tokens as %s, from a vocabulary of %lld\n", opts->output,
               integer_field(result, "tokens"), string_field(result, "dtype"),
               integer_field(result, "vocab_size"));
    json_object_put(result);
    return EXIT_OK;
}

static int run(int argc, char **argv)
{
    command_options opts = {0};
    const option options[] = {{"--tokenizer", .text = &opts.tokenizer},
                              {"--output", .text = &opts.output, .short_name = "-o"},
                              {"--columns", .text = &opts.columns},
                              {"--threads", .integer = &opts.threads, .min = 1, .max = 1024},
                              {"--json", .flag = &opts.json},
                              {0}};
    int exit_status =
        parse_arguments_or_report(&tokenize_command, argc, argv, options, &opts.files);
    const char *missing = !opts.tokenizer     ? "a tokenizer with --tokenizer T"
                          : !opts.files.count ? "the files to read"
                          : !opts.output      ? "the file to write with -o OUT.npy"
                                              : NULL;
    if (exit_status == NO_EXIT)
        exit_status =
            missing ? usage_error(&tokenize_command, "name %s", missing) : tokenize(&opts);
    free(opts.files.items);
    return exit_status;
}

const command tokenize_command = {"tokenize", "turn text into token ids", help, run};
