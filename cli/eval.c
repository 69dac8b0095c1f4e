/* moiety eval */
#include "command.h"
#include "progress.h"

#include <math.h>
#include <stdlib.h>

static const char help[] =
    "usage: moiety eval MODEL --data FILE [--seq-len N] [--dtype TYPE] [--threads N] [--json]\n"
    "\n"
    "Prints a model's mean loss and perplexity over the whole of the data. MODEL is a\n"
    "Hugging Face folder, a name in the local hub cache, or a run's output.dir.\n"
    "\n"
    "options:\n"
    "  --data FILE    text, JSON Lines or token ids; a quoted glob, or several --data, join files\n"
    "  --seq-len N    tokens in a sequence (default: as trained, or else at most 1024)\n"
    "  --dtype TYPE   of the ids in a .bin file, such as uint16\n"
    "  --threads N    (default: every core)\n"
    "  --json         print the result as JSON\n"
    "\n"
    "examples:\n"
    "  moiety eval runs/first --data heldout.txt\n"
    "  moiety eval models/mixtral --data ids.npy --seq-len 512 --json\n";

typedef struct {
    words models, data;
    const char *dtype;
    int64_t seq_len, threads;
    bool json;
} request;

static void show_progress(void *user, int64_t done, int64_t total)
{
    progress_meter *meter = user;
    meter->total = total;
    char details[48];
    snprintf(details, sizeof details, "%.0f tokens/s", (double)done / progress_seconds(meter));
    progress_update(meter, done, details, false);
}

static int evaluate(const request *r)
{
    moiety_error err;
    moiety_model *model;
    moiety_evaluation result = {0};
    moiety_status status = moiety_model_load(&model, r->models.items[0], (int)r->threads, &err);
    progress_meter meter = progress_start("token", 0, 0);
    if (!status)
        status = moiety_model_evaluate(model, r->data.items, r->data.count, r->dtype, r->seq_len,
                                       show_progress, &meter, &result, &err);
    progress_clear(&meter);
    moiety_model_free(model);
    if (status) return report_failure(status, &err);

    if (result.cut)
        fprintf(stderr,
                "moiety: %lld examples are longer than %lld tokens, and lost their end; --seq-len "
                "raises that\n",
                (long long)result.cut, (long long)result.seq_len);
    const double perplexity = exp(result.loss);
    if (r->json)
        return print_json(json_pack("{s:f, s:o, s:I, s:I}", "loss", result.loss, "perplexity",
                                    isfinite(perplexity) ? json_real(perplexity) : json_null(),
                                    "tokens", (json_int_t)result.tokens, "seq_len",
                                    (json_int_t)result.seq_len));
    printf("loss %.6f  perplexity %.4f  tokens %lld  seq_len %lld\n", result.loss, perplexity,
           (long long)result.tokens, (long long)result.seq_len);
    return EXIT_DONE;
}

static int run(int argc, char **argv)
{
    request r = {0};
    const option options[] = {{"--data", .list = &r.data},
                              {"--seq-len", .integer = &r.seq_len, .least = 1, .most = 1 << 24},
                              {"--dtype", .text = &r.dtype},
                              {"--threads", .integer = &r.threads, .least = 1, .most = 1024},
                              {"--json", .flag = &r.json},
                              {0}};
    int outcome = read_arguments(&eval_command, argc, argv, options, &r.models);
    if (outcome == GO_ON && r.models.count == 0)
        outcome = usage_error(&eval_command, "name a model's folder");
    if (outcome == GO_ON && r.models.count > 1)
        outcome = usage_error(&eval_command,
                              "unexpected '%s'; name one model, and quote a glob after --data",
                              r.models.items[1]);
    if (outcome == GO_ON)
        outcome = r.data.count ? evaluate(&r)
                               : usage_error(&eval_command, "name the data with --data FILE");
    free(r.models.items);
    free(r.data.items);
    return outcome;
}

const command eval_command = {"eval", "measure a model's loss on a file", help, run};
