/* moiety convert */
#include "findings.h"
#include "sizes.h"

#include <math.h>
#include <stdlib.h>

static const char help[] =
    "usage: moiety convert IN OUT [--dtype TYPE] [--shard-size SIZE] [--weights-only] [--json]\n"
    "       moiety convert DENSE OUT --experts N --top-k K [--seed N] ...\n"
    "\n"
    "Writes a model or a checkpoint to the new folder OUT. IN is a Hugging Face folder, a\n"
    "checkpoint or a run's output.dir. A checkpoint stays one that resumes, unless --weights-only\n"
    "is given. With --experts, a Llama or a Mistral becomes a Mixtral with the same outputs.\n"
    "\n"
    "options:\n"
    "  --dtype TYPE         of the weights and their average: bf16, fp16 or fp32 (default: as is)\n"
    "  --shard-size SIZE    the most in one file, such as 5GB or 200MiB (default: 1GiB)\n"
    "  --weights-only       leave out the optimizer's moments, the average and trainer.json\n"
    "  --experts N          in each layer, all copies of its MLP\n"
    "  --top-k K            experts for each token (default: 2)\n"
    "  --seed N             of the new routers (default: 0)\n"
    "  --json               print the result as JSON\n"
    "\n"
    "examples:\n"
    "  moiety convert runs/first models/first --dtype bf16 --weights-only\n"
    "  moiety convert runs/first/latest/ema models/averaged --dtype fp16 --shard-size 5GB\n"
    "  moiety convert HuggingFaceTB/SmolLM2-135M-Instruct models/smol-4x --experts 4 --top-k 2\n";

static int convert(const char *const *paths, const moiety_conversion *how, bool json)
{
    moiety_error err;
    char *text;
    json_object *made;
    progress_meter meter = progress_start("MB", 0, 0);
    const moiety_status status =
        moiety_convert(&text, paths[0], paths[1], how, show_megabytes, &meter, &err);
    const int outcome = take_findings(&made, status, text, &err, &meter, json);
    if (outcome != GO_ON) return outcome;
    const json_object *parts = json_object_object_get(made, "parts");
    if (how->dtype && json_item_count(parts) > 1)
        fputs("moiety: the trainer's state is kept, with the moments in their own type; "
              "--weights-only leaves it out\n",
              stderr);
    if (how->top_k == 1 && how->experts > 1)
        fputs("moiety: with one expert for each token its gate is always 1, so the routers will "
              "learn from the balance loss alone\n",
              stderr);
    if (!json) {
        printf("%s: %s of ", text_at(made, "path"),
               show_size((double)count_at(made, "bytes")).text);
        print_words(parts);
        putchar('\n');
    }
    json_object_put(made);
    return EXIT_DONE;
}

static int run(int argc, char **argv)
{
    bool json = false;
    const char *size = NULL;
    int64_t seed = -1;
    words paths = {0};
    moiety_conversion how = {0};
    const option options[] = {{"--dtype", .text = &how.dtype},
                              {"--shard-size", .text = &size},
                              {"--weights-only", .flag = &how.weights_only},
                              {"--experts", .integer = &how.experts, .least = 1, .most = 65536},
                              {"--top-k", .integer = &how.top_k, .least = 1, .most = 65536},
                              {"--seed", .integer = &seed, .least = 0, .most = 0x1p62},
                              {"--json", .flag = &json},
                              {0}};
    int outcome = read_arguments(&convert_command, argc, argv, options, &paths);
    const double bytes = size ? read_size(size) : 0;
    if (outcome == GO_ON && isnan(bytes))
        outcome = usage_error(&convert_command,
                              "--shard-size is '%s'; use a size such as 5GB or 200MiB", size);
    if (outcome == GO_ON && !how.experts && (how.top_k || seed >= 0))
        outcome =
            usage_error(&convert_command, "--top-k and --seed are for upcycling; add --experts N");
    if (how.experts && !how.top_k) how.top_k = how.experts > 1 ? 2 : 1;
    how.seed = seed < 0 ? 0 : (uint64_t)seed;
    how.shard_bytes = (int64_t)fmin(ceil(bytes), 0x1p62);
    if (outcome == GO_ON)
        outcome = paths.count == 2 ? convert(paths.items, &how, json)
                                   : usage_error(&convert_command,
                                                 "name the folder to read, and a new one to write");
    free(paths.items);
    return outcome;
}

const command convert_command = {
    "convert", "change a model's type or shard size, drop trainer state, or upcycle", help, run};
