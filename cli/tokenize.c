/* moiety tokenize */
#include "findings.h"

#include <stdlib.h>

static const char help[] =
    "usage: moiety tokenize --tokenizer T FILE... -o OUT.npy [--threads N] [--json]\n"
    "\n"
    "Writes the token ids of the files, end to end, to one NumPy file. A FILE is text, or JSON\n"
    "Lines with a \"text\" in each record; it may be packed as .gz or .zst, or be a quoted glob.\n"
    "\n"
    "options:\n"
    "  --tokenizer T        a tokenizer.json, its folder, or bytes\n"
    "  -o, --output FILE    the .npy file to write\n"
    "  --threads N          (default: every core)\n"
    "  --json               print the result as JSON\n"
    "\n"
    "examples:\n"
    "  moiety tokenize --tokenizer models/mixtral book.txt -o book.npy\n"
    "  moiety tokenize --tokenizer tokenizer.json 'corpus/*.jsonl.zst' -o corpus.npy\n";

typedef struct {
    const char *tokenizer, *output;
    words files;
    int64_t threads;
    bool json;
} request;

static int tokenize(const request *r)
{
    moiety_error err;
    char *text;
    json_object *made;
    progress_meter meter = progress_start("MB", 0, 0);
    const moiety_status status =
        moiety_tokenize(&text, r->tokenizer, r->files.items, r->files.count, r->output,
                        (int)r->threads, show_megabytes, &meter, &err);
    const int outcome = take_findings(&made, status, text, &err, &meter, r->json);
    if (outcome != GO_ON) return outcome;
    if (!r->json)
        printf("%s: %lld tokens as %s, from a vocabulary of %lld\n", r->output,
               count_at(made, "tokens"), text_at(made, "dtype"), count_at(made, "vocab_size"));
    json_object_put(made);
    return EXIT_DONE;
}

static int run(int argc, char **argv)
{
    request r = {0};
    const option options[] = {{"--tokenizer", .text = &r.tokenizer},
                              {"--output", .text = &r.output, .short_name = "-o"},
                              {"--threads", .integer = &r.threads, .least = 1, .most = 1024},
                              {"--json", .flag = &r.json},
                              {0}};
    int outcome = read_arguments(&tokenize_command, argc, argv, options, &r.files);
    const char *missing = !r.tokenizer     ? "a tokenizer with --tokenizer T"
                          : !r.files.count ? "the files to read"
                          : !r.output      ? "the file to write with -o OUT.npy"
                                           : NULL;
    if (outcome == GO_ON)
        outcome = missing ? usage_error(&tokenize_command, "name %s", missing) : tokenize(&r);
    free(r.files.items);
    return outcome;
}

const command tokenize_command = {"tokenize", "turn text into token ids", help, run};
