/* moiety generate */
#include "command.h"

#include <stdlib.h>
#include <string.h>

static const char help[] =
    "usage: moiety generate MODEL --prompt TEXT [options]\n"
    "\n"
    "Prints the prompt and continues it, token by token. MODEL is a Hugging Face folder, or a "
    "run's\n"
    "output.dir. Without --temperature, --top-k or --top-p, it takes the likeliest token each "
    "time.\n"
    "\n"
    "options:\n"
    "  --prompt TEXT      the text to continue\n"
    "  --max-tokens N     stop after this many new tokens (default: 256)\n"
    "  --temperature T    sample; 0 is greedy (default: 1 with --top-k or --top-p, otherwise 0)\n"
    "  --top-k K          sample among the K likeliest tokens\n"
    "  --top-p P          sample among the fewest tokens that hold probability P\n"
    "  --seed N           of the sampling (default: 0)\n"
    "  --tokenizer T      a tokenizer.json, its folder, a name in the hub cache, or bytes\n"
    "                     (default: the model's)\n"
    "  --threads N        (default: every core)\n"
    "  --json             print the prompt, the new text and its ids as JSON, at the end\n"
    "\n"
    "examples:\n"
    "  moiety generate runs/first --prompt 'Once upon a time'\n"
    "  moiety generate runs/first --prompt 'The ' --temperature 0.8 --top-k 40 --seed 7\n";

typedef struct {
    const char *prompt, *tokenizer;
    moiety_sampling sampling;
    int64_t threads;
    bool json;
} request;

/* The prompt waits for the first token, so that a refusal leaves stdout empty. */
typedef struct {
    const char *prompt;
    FILE *text;
    json_object *ids; /* or NULL */
    bool failed;
} transcript;

static bool take_token(void *user, int32_t id, const char *text, size_t size)
{
    transcript *t = user;
    fputs(t->prompt, t->text);
    t->prompt = "";
    t->failed = (t->ids && json_object_array_add(t->ids, json_object_new_int64(id)) != 0) ||
                fwrite(text, 1, size, t->text) != size || fflush(t->text) != 0;
    return !t->failed;
}

static int stream_text(moiety_model *model, const request *r)
{
    moiety_error err;
    transcript t = {r->prompt, stdout, NULL};
    const moiety_status status =
        moiety_model_generate(model, r->prompt, &r->sampling, take_token, &t, &err);
    if (status) return report_failure(status, &err);
    printf("%s\n", t.prompt);
    return EXIT_DONE;
}

static int collect_json(moiety_model *model, const request *r)
{
    moiety_error err = {"out of memory"};
    char *text = NULL;
    size_t size = 0;
    transcript t = {"", open_memstream(&text, &size), json_object_new_array()};
    moiety_status status =
        t.text ? moiety_model_generate(model, r->prompt, &r->sampling, take_token, &t, &err)
               : MOIETY_NO_MEMORY;
    if (t.text && (fclose(t.text) != 0 || t.failed || !text) && !status) status = MOIETY_NO_MEMORY;
    const int outcome =
        status ? report_failure(status, &err)
               : print_json(JSON_OBJECT({"prompt", json_lossy_string(r->prompt)},
                                        {"text", json_lossy_span((text_span){text, size})},
                                        {"ids", json_object_get(t.ids)}));
    json_object_put(t.ids);
    free(text);
    return outcome;
}

static int generate(const char *folder, const request *r)
{
    moiety_error err;
    moiety_model *model;
    moiety_status status = moiety_model_load(&model, folder, (int)r->threads, &err);
    if (status) return report_failure(status, &err);
    if (r->tokenizer) status = moiety_model_set_tokenizer(model, r->tokenizer, &err);
    const int outcome = status    ? report_failure(status, &err)
                        : r->json ? collect_json(model, r)
                                  : stream_text(model, r);
    moiety_model_free(model);
    return outcome;
}

static int run(int argc, char **argv)
{
    request r = {.sampling = {.max_tokens = 256, .temperature = -1}};
    moiety_sampling *s = &r.sampling;
    int64_t seed = 0;
    words models = {0};
    const option options[] = {{"--prompt", .text = &r.prompt},
                              {"--max-tokens", .integer = &s->max_tokens, .most = 1 << 24},
                              {"--temperature", .number = &s->temperature, .most = 1e6},
                              {"--top-k", .integer = &s->top_k, .most = 1 << 24},
                              {"--top-p", .number = &s->top_p, .least = 1e-9, .most = 1},
                              {"--seed", .integer = &seed, .most = 0x1p63},
                              {"--tokenizer", .text = &r.tokenizer},
                              {"--threads", .integer = &r.threads, .least = 1, .most = 1024},
                              {"--json", .flag = &r.json},
                              {0}};
    int outcome = read_arguments(&generate_command, argc, argv, options, &models);
    s->seed = (uint64_t)seed;
    if (s->temperature < 0) s->temperature = s->top_k > 0 || s->top_p > 0 ? 1 : 0;
    if (outcome == GO_ON && models.count == 0)
        outcome = usage_error(&generate_command, "name a model's folder");
    if (outcome == GO_ON && models.count > 1)
        outcome = usage_error(&generate_command,
                              "unexpected '%s'; name one model, and put the prompt in quotes",
                              models.items[1]);
    if (outcome == GO_ON)
        outcome = r.prompt ? generate(models.items[0], &r)
                           : usage_error(&generate_command,
                                         "give the text to continue with --prompt TEXT");
    free(models.items);
    return outcome;
}

const command generate_command = {"generate", "continue a text", help, run};
