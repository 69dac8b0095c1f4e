/* `moiety generate` continues a prompt, and streams the text or prints it as JSON. */
#include "model_options.h"

#include <stdlib.h>
#include <string.h>

static const char help[] =
    "usage: moiety generate MODEL --prompt TEXT [options]\n"
    "\n"
    "Prints the prompt and streams the generated tokens. MODEL is a Hugging Face folder, or a\n"
    "run's output.dir. Decoding is greedy unless --temperature, --top-k or --top-p is given.\n"
    "\n"
    "options:\n"
    "  --prompt TEXT      the text to continue\n"
    "  --max-tokens N     stop after this many new tokens (default: 256)\n"
    "  --temperature T    the sampling temperature; 0 is greedy\n"
    "                     (default: 1 with --top-k or --top-p, otherwise 0)\n"
    "  --top-k K          sample from the K most likely tokens\n"
    "  --top-p P          sample from the most likely tokens whose probabilities sum to P\n"
    "  --seed N           the seed for sampling (default: 0)\n" MODEL_OPTIONS_HELP
    "  --json             print the prompt, the new text and its ids as JSON, at the end\n"
    "\n"
    "examples:\n"
    "  moiety generate runs/first --prompt 'Once upon a time'\n"
    "  moiety generate runs/first --prompt 'The ' --temperature 0.8 --top-k 40 --seed 7\n";

typedef struct {
    const char *prompt;
    moiety_sampling sampling;
    model_options model;
    bool json;
} command_options;

/* The state of the token callback. The prompt is printed together with the first token, so that
 * stdout stays empty if the input is rejected. */
typedef struct {
    const char *prompt;
    FILE *text;
    json_object *ids; /* NULL unless the ids are collected for --json. */
    bool failed;
} token_writer;

static bool write_token(void *user, int32_t id, const char *text, size_t size)
{
    token_writer *writer = user;
    fputs(writer->prompt, writer->text);
    writer->prompt = "";
    writer->failed =
        (writer->ids && json_object_array_add(writer->ids, json_object_new_int64(id)) != 0) ||
        fwrite(text, 1, size, writer->text) != size || fflush(writer->text) != 0;
    return !writer->failed;
}

static int stream_text(moiety_model *model, const command_options *opts)
{
    moiety_error err;
    token_writer writer = {opts->prompt, stdout, NULL};
    const moiety_status status =
        moiety_model_generate(model, opts->prompt, &opts->sampling, write_token, &writer, &err);
    if (status) return report_failure(status, &err);
    printf("%s\n", writer.prompt);
    return EXIT_OK;
}

static int collect_json(moiety_model *model, const command_options *opts)
{
    moiety_error err = {"out of memory"};
    char *text = NULL;
    size_t size = 0;
    token_writer writer = {"", open_memstream(&text, &size), json_object_new_array()};
    moiety_status status = writer.text ? moiety_model_generate(model, opts->prompt, &opts->sampling,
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

static int generate(const char *folder, const command_options *opts)
{
    moiety_model *model;
    int exit_status = load_model(&model, folder, &opts->model);
    if (exit_status != NO_EXIT) return exit_status;
    exit_status = opts->json ? collect_json(model, opts) : stream_text(model, opts);
    moiety_model_free(model);
    return exit_status;
}

static int run(int argc, char **argv)
{
    command_options opts = {.sampling = {.max_tokens = 256, .temperature = -1}};
    moiety_sampling *s = &opts.sampling;
    int64_t seed = 0;
    string_list models = {0};
    const option options[] = {{"--prompt", .text = &opts.prompt},
                              {"--max-tokens", .integer = &s->max_tokens, .max = 1 << 24},
                              {"--temperature", .number = &s->temperature, .max = 1e6},
                              {"--top-k", .integer = &s->top_k, .max = 1 << 24},
                              {"--top-p", .number = &s->top_p, .min = 1e-9, .max = 1},
                              {"--seed", .integer = &seed, .max = 0x1p63},
                              MODEL_OPTIONS(opts.model),
                              {"--json", .flag = &opts.json},
                              {0}};
    int exit_status = parse_arguments_or_report(&generate_command, argc, argv, options, &models);
    s->seed = (uint64_t)seed;
    if (s->temperature < 0) s->temperature = s->top_k > 0 || s->top_p > 0 ? 1 : 0;
    if (exit_status == NO_EXIT && models.count == 0)
        exit_status = usage_error(&generate_command, "name a model's folder");
    if (exit_status == NO_EXIT && models.count > 1)
        exit_status = usage_error(&generate_command,
                                  "unexpected '%s'; name one model, and put the prompt in quotes",
                                  models.items[1]);
    if (exit_status == NO_EXIT)
        exit_status = opts.prompt ? generate(models.items[0], &opts)
                                  : usage_error(&generate_command,
                                                "give the text to continue with --prompt TEXT");
    free(models.items);
    return exit_status;
}

const command generate_command = {"generate", "generate text from a prompt", help, run};
