/* moiety eval */
#include "command.h"
#include "progress.h"

#include <math.h>
#include <stdlib.h>

static const char help[] =
    "usage: moiety eval MODEL --data FILE [--seq-len N] [--dtype TYPE] [--tokenizer T]\n"
    "                   [--threads N] [--json]\n"
    "       moiety eval MODEL --data IMAGES [--labels FILE] [--threads N] [--json]\n"
    "\n"
    "Prints a model's mean loss over the whole of the data, and its perplexity or, for a\n"
    "classifier, its accuracy. MODEL is a Hugging Face folder, a name in the local hub\n"
    "cache, or a run's output.dir.\n"
    "\n"
    "options:\n"
    "  --data FILE    text, JSON Lines, token ids, or images as IDX or .npy; a quoted glob, or\n"
    "                 several --data, join files\n"
    "  --labels FILE  of the images (default: their file's name, with labels for images)\n"
    "  --seq-len N    tokens in a sequence (default: as trained, or else at most 1024)\n"
    "  --dtype TYPE   of the ids in a .bin file, such as uint16\n"
    "  --tokenizer T  a tokenizer.json, its folder, a name in the hub cache, or bytes\n"
    "                 (default: the model's)\n"
    "  --threads N    (default: every core)\n"
    "  --json         print the result as JSON\n"
    "\n"
    "examples:\n"
    "  moiety eval runs/first --data heldout.txt\n"
    "  moiety eval models/mixtral --data ids.npy --seq-len 512 --json\n"
    "  moiety eval runs/fashion/latest/ema --data t10k-images-idx3-ubyte.gz\n";

typedef struct {
    words models, data, labels;
    const char *dtype, *tokenizer;
    int64_t seq_len, threads;
    bool json;
} request;

static void show_progress(void *user, int64_t done, int64_t total)
{
    progress_meter *meter = user;
    meter->total = total;
    char details[48];
    snprintf(details, sizeof details, "%.0f %ss/s", (double)done / progress_seconds(meter),
             meter->unit);
    progress_update(meter, done, details, false);
}

static int evaluate_images(moiety_model *model, const request *r)
{
    if (moiety_model_class_count(model) && (r->seq_len || r->dtype))
        return usage_error(&eval_command,
                           "%s is for text, and this model reads images; leave it out",
                           r->seq_len ? "--seq-len" : "--dtype");
    moiety_error err;
    moiety_classification result;
    progress_meter meter = progress_start("image", 0, 0);
    const moiety_status status =
        moiety_model_evaluate_images(model, r->data.items, r->data.count, r->labels.items,
                                     r->labels.count, show_progress, &meter, &result, &err);
    progress_clear(&meter);
    if (status) return report_failure(status, &err);
    if (r->json)
        return print_json(JSON_OBJECT({"loss", json_object_new_double(result.loss)},
                                      {"accuracy", json_object_new_double(result.accuracy)},
                                      {"images", json_object_new_int64(result.images)}));
    printf("loss %.6f  accuracy %.4f  images %lld\n", result.loss, result.accuracy,
           (long long)result.images);
    return EXIT_DONE;
}

static int evaluate_text(moiety_model *model, const request *r)
{
    moiety_error err;
    moiety_evaluation result = {0};
    progress_meter meter = progress_start("token", 0, 0);
    const moiety_status status =
        moiety_model_evaluate(model, r->data.items, r->data.count, r->dtype, r->seq_len,
                              show_progress, &meter, &result, &err);
    progress_clear(&meter);
    if (status) return report_failure(status, &err);

    if (result.cut)
        fprintf(stderr,
                "moiety: %lld examples are longer than %lld tokens, and lost their end; --seq-len "
                "raises that\n",
                (long long)result.cut, (long long)result.seq_len);
    const double perplexity = exp(result.loss);
    if (r->json)
        return print_json(JSON_OBJECT(
            {"loss", json_object_new_double(result.loss)},
            {"perplexity", isfinite(perplexity) ? json_object_new_double(perplexity) : NULL},
            {"tokens", json_object_new_int64(result.tokens)},
            {"seq_len", json_object_new_int64(result.seq_len)},
            {"cut", json_object_new_int64(result.cut)}));
    printf("loss %.6f  perplexity %.4f  tokens %lld  seq_len %lld\n", result.loss, perplexity,
           (long long)result.tokens, (long long)result.seq_len);
    return EXIT_DONE;
}

static int evaluate(const request *r)
{
    moiety_error err;
    moiety_model *model;
    moiety_status status = moiety_model_load(&model, r->models.items[0], (int)r->threads, &err);
    if (status) return report_failure(status, &err);
    if (r->tokenizer) status = moiety_model_set_tokenizer(model, r->tokenizer, &err);
    const bool images = moiety_model_class_count(model) || r->labels.count;
    const int outcome = status   ? report_failure(status, &err)
                        : images ? evaluate_images(model, r)
                                 : evaluate_text(model, r);
    moiety_model_free(model);
    return outcome;
}

static int run(int argc, char **argv)
{
    request r = {0};
    const option options[] = {{"--data", .list = &r.data},
                              {"--labels", .list = &r.labels},
                              {"--seq-len", .integer = &r.seq_len, .least = 1, .most = 1 << 24},
                              {"--dtype", .text = &r.dtype},
                              {"--tokenizer", .text = &r.tokenizer},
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
    free(r.labels.items);
    return outcome;
}

const command eval_command = {"eval", "measure a model's loss or accuracy on a file", help, run};
