/* `moiety generate` continues a prompt, or the prompts of a file's records, and prints the text or
 * JSON. */
#include "escaping.h"
#include "model_options.h"
#include "result.h"
#include "sampling_options.h"

#include <stdlib.h>
#include <string.h>

static const char help[] =
    "usage: moiety generate MODEL --prompt TEXT [options]\n"
    "       moiety generate MODEL --data FILE [options]\n"
    "\n"
    "Prints the prompt and streams the generated tokens. With --data, it does so for each record,\n"
    "in order. MODEL is a Hugging Face folder, or a run's output.dir. Decoding is greedy unless\n"
    "--temperature, --top-k, --top-p or --min-p is given.\n"
    "\n"
    "options:\n"
    "  --prompt TEXT      the text to continue\n"
    "  --data FILE        records with `prompt` or `messages`; for several files, name a folder,\n"
    "                     quote a glob or repeat --data\n"
    "  --batch N          how many records to decode at once (default: 32)\n"
    "  --columns MAP      the records' column names, such as '{prompt: question}'\n"
    "  --chat-template F  the template for conversations (default: the tokenizer's)\n"
    "  --max-tokens N     stop after this many new tokens (default: 256)\n"
    "  --temperature T    the sampling temperature; 0 is greedy\n"
    "                     (default: 1 with --top-k, --top-p or --min-p, otherwise "
    "0)\n" SAMPLING_OPTIONS_HELP MODEL_OPTIONS_HELP
    "  --json             print each prompt, its new text and their ids as a line of JSON\n"
    "\n"
    "examples:\n"
    "  moiety generate runs/first --prompt 'Once upon a time'\n"
    "  moiety generate runs/first --prompt 'The ' --temperature 0.8 --top-k 40 --seed 7\n"
    "  moiety generate runs/chat --data questions.jsonl --json > answers.jsonl\n";

typedef struct {
    string_list models, data;
    const char *prompt, *columns, *chat_template;
    int64_t batch;
    moiety_sampling sampling;
    model_options model;
    bool json;
} command_options;

/* ---- One prompt ---- */

/* The state of the token callback. The prompt is printed together with the first token, so that
 * stdout stays empty if the input is rejected. */
typedef struct {
    const char *prompt;
    text_printer printer;
} token_printer;

static bool print_token(void *user, int32_t id, const char *text, size_t size)
{
    (void)id;
    token_printer *p = user;
    fputs(p->prompt, stdout);
    p->prompt = "";
    print_piece(&p->printer, (text_span){text, size});
    return fflush(stdout) == 0 && !ferror(stdout);
}

static int stream_text(moiety_model *model, const command_options *opts)
{
    moiety_error err;
    token_printer p = {opts->prompt, printer_for_stdout()};
    const moiety_status status =
        moiety_model_generate(model, opts->prompt, &opts->sampling, print_token, &p, &err);
    if (status) return report_failure(status, &err);
    print_end(&p.printer);
    printf("%s\n", p.prompt);
    return EXIT_OK;
}

typedef struct {
    FILE *text;
    json_object *ids;
    bool failed;
} token_writer;

static bool write_token(void *user, int32_t id, const char *text, size_t size)
{
    token_writer *writer = user;
    writer->failed = json_object_array_add(writer->ids, json_object_new_int64(id)) != 0 ||
                     fwrite(text, 1, size, writer->text) != size || fflush(writer->text) != 0;
    return !writer->failed;
}

static int collect_json(moiety_model *model, const command_options *opts)
{
    moiety_error err = {"out of memory"};
    char *text = NULL;
    size_t size = 0;
    token_writer writer = {open_memstream(&text, &size), json_object_new_array()};
    moiety_status status = writer.text && writer.ids
                               ? moiety_model_generate(model, opts->prompt, &opts->sampling,
                                                       write_token, &writer, &err)
                               : MOIETY_NO_MEMORY;
    if (writer.text && (fclose(writer.text) != 0 || writer.failed || !text) && !status)
        status = MOIETY_NO_MEMORY;
    const int exit_status =
        status ? report_failure(status, &err)
               : print_json(JSON_OBJECT({"prompt", json_lossy_string(opts->prompt)},
                                        {"text", json_lossy_span((text_span){text, size})},
                                        {"ids", json_object_get(writer.ids)}));
    json_object_put(writer.ids);
    free(text);
    return exit_status;
}

/* ---- Records ---- */

typedef struct {
    progress_meter meter; /* It comes first, for print_note. */
    bool json;
    long long records, tokens;
    int exit_status;
} record_printer;

static bool print_completion(void *user, const moiety_completion *completion)
{
    record_printer *p = user;
    progress_clear(&p->meter);
    p->records++;
    p->tokens += (long long)completion->id_count;
    if (p->json) {
        p->exit_status = print_json(completion_as_json(completion));
    } else {
        text_printer printer = printer_for_stdout();
        printf("--- record %lld ---\n", p->records);
        print_piece(&printer, (text_span){completion->prompt, completion->prompt_size});
        print_piece(&printer, (text_span){completion->text, completion->text_size});
        print_end(&printer);
        putchar('\n');
    }
    return p->exit_status == EXIT_OK && fflush(stdout) == 0 && !ferror(stdout);
}

static void show_progress(void *user, int64_t done, int64_t total)
{
    record_printer *p = user;
    p->meter.total = total;
    char details[48];
    snprintf(details, sizeof details, "%.0f tokens/s",
             (double)p->tokens / progress_seconds(&p->meter));
    progress_update(&p->meter, done, details, false);
}

static int complete_records(moiety_model *model, const command_options *opts)
{
    moiety_error err;
    record_printer p = {.meter = progress_start("record", 0, 0), .json = opts->json};
    const moiety_data_options options = {.columns = opts->columns,
                                         .chat_template = opts->chat_template,
                                         .progress = show_progress,
                                         .note = print_note,
                                         .user = &p};
    const moiety_status status =
        moiety_model_generate_records(model, opts->data.items, opts->data.count, &options,
                                      &opts->sampling, opts->batch, print_completion, &err);
    progress_clear(&p.meter);
    return status ? report_failure(status, &err) : p.exit_status;
}

/* ---- The command ---- */

static int check_usage(const command_options *opts)
{
    const command *c = &generate_command;
    const char *data_option = opts->batch           ? "--batch"
                              : opts->columns       ? "--columns"
                              : opts->chat_template ? "--chat-template"
                                                    : NULL;
    if (opts->models.count == 0) return usage_error(c, "name a model's folder");
    if (opts->models.count > 1)
        return usage_error(c, "unexpected '%s'; name one model, and %s", opts->models.items[1],
                           opts->data.count ? "quote a glob after --data"
                                            : "put the prompt in quotes");
    if (!opts->prompt && !opts->data.count)
        return usage_error(
            c, "give the text to continue with --prompt TEXT, or records with --data FILE");
    if (opts->prompt && opts->data.count)
        return usage_error(c, "--prompt and --data are both given; keep one");
    if (opts->prompt && data_option)
        return usage_error(c, "%s is for the records of --data; leave it out", data_option);
    return NO_EXIT;
}

static int generate(const command_options *opts)
{
    moiety_model *model;
    int exit_status = load_model(&model, opts->models.items[0], &opts->model);
    if (exit_status != NO_EXIT) return exit_status;
    exit_status = !opts->prompt ? complete_records(model, opts)
                  : opts->json  ? collect_json(model, opts)
                                : stream_text(model, opts);
    moiety_model_free(model);
    return exit_status;
}

static int run(int argc, char **argv)
{
    command_options opts = {0};
    sampling_options sampling = NO_SAMPLING_OPTIONS;
    const option options[] = {{"--prompt", .text = &opts.prompt},
                              {"--data", .list = &opts.data},
                              {"--batch", .integer = &opts.batch, .min = 1, .max = 1024},
                              {"--columns", .text = &opts.columns},
                              {"--chat-template", .text = &opts.chat_template},
                              SAMPLING_OPTIONS(sampling),
                              MODEL_OPTIONS(opts.model),
                              {"--json", .flag = &opts.json},
                              {0}};
    int exit_status =
        parse_arguments_or_report(&generate_command, argc, argv, options, &opts.models);
    opts.sampling =
        (moiety_sampling){.max_tokens = 256, .temperature = asks_for_sampling(&sampling) ? 1 : 0};
    override_sampling(&opts.sampling, &sampling);
    if (exit_status == NO_EXIT) exit_status = check_usage(&opts);
    if (exit_status == NO_EXIT) exit_status = generate(&opts);
    free(opts.models.items);
    free(opts.data.items);
    return exit_status;
}

const command generate_command = {"generate", "generate text for a prompt, or for a file's records",
                                  help, run};
