/* `moiety convert` copies a model or a checkpoint, and can change its dtype, upcycle it, or merge
 * its adapter. */
#include "result.h"
#include "sizes.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

static const char help[] =
    "usage: moiety convert IN OUT [--dtype TYPE] [--shard-size SIZE] [--weights-only] [--json]\n"
    "       moiety convert ADAPTER OUT --merge [--base MODEL] [--quantize Q] ...\n"
    "       moiety convert DENSE OUT --experts N --top-k K [--seed N] ...\n"
    "\n"
    "Copies a model or a checkpoint to the new folder OUT. IN is a Hugging Face folder, a\n"
    "checkpoint or a run's output.dir. A converted checkpoint can still be resumed, unless\n"
    "--weights-only is given.\n"
    "\n"
    "--merge writes the base of a LoRA adapter with the adapter merged in, as a plain model.\n"
    "\n"
    "--experts upcycles a dense model into an MoE model with the same outputs: llama and mistral\n"
    "become mixtral, qwen2 becomes qwen2_moe, qwen3 becomes qwen3_moe, and granite becomes\n"
    "granitemoe.\n"
    "\n"
    "options:\n"
    "  --dtype TYPE         bf16, fp16 or fp32, for the weights and the EMA (default: unchanged)\n"
    "  --shard-size SIZE    the maximum file size, such as 5GB or 200MiB (default: 1GiB)\n"
    "  --weights-only       leave out the optimizer state, the EMA and trainer.json\n"
    "  --merge              merge the adapter into its base\n"
    "  --base MODEL         the adapter's base, if it is not where the adapter says\n"
    "  --quantize Q         merge into the experts' values in q8_0 or nf4 (default: none)\n"
    "  --experts N          experts per layer; each is a copy of the layer's MLP\n"
    "  --top-k K            experts per token (default: 2)\n"
    "  --seed N             the seed for the new routers' weights (default: 0)\n"
    "  --json               print the result as JSON\n"
    "\n"
    "examples:\n"
    "  moiety convert runs/first models/first --dtype bf16 --weights-only\n"
    "  moiety convert runs/lora models/tuned --merge\n"
    "  moiety convert runs/first/latest/ema models/averaged --dtype fp16 --shard-size 5GB\n"
    "  moiety convert HuggingFaceTB/SmolLM2-135M-Instruct models/smol-4x --experts 4 --top-k 2\n";

static int convert(const char *const *paths, const moiety_conversion *conversion, bool json)
{
    moiety_error err;
    char *text;
    json_object *result;
    progress_meter meter = progress_start("MB", 0, 0);
    const moiety_status status =
        moiety_convert(&text, paths[0], paths[1], conversion, report_megabytes, &meter, &err);
    const int exit_status = parse_result(&result, status, text, &err, &meter, json);
    if (exit_status != NO_EXIT) return exit_status;
    const json_object *parts = json_object_object_get(result, "parts");
    if (conversion->dtype && json_item_count(parts) > 1)
        fputs("moiety: the optimizer state is kept, and its dtype is unchanged; "
              "--weights-only leaves it out\n",
              stderr);
    if (conversion->top_k == 1 && conversion->experts > 1)
        fputs("moiety: with one expert per token, the routing weight is always 1, so the routers "
              "will learn from the balance loss alone\n",
              stderr);
    const char *trained_over = string_field(result, "trained_over");
    if (trained_over && strcmp(trained_over, "none") != 0 && !conversion->quantize)
        fprintf(stderr,
                "moiety: the adapter was trained over %s experts, and is merged into the stored "
                "ones; --quantize %s merges it into the values that it was trained over\n",
                trained_over, trained_over);
    if (json_object_object_get(result, "adapter"))
        fputs(
            "moiety: the copy is an adapter, which needs its base; --merge writes a whole model\n",
            stderr);
    if (!json) {
        printf("%s: %s of ", string_field(result, "path"),
               format_size((double)integer_field(result, "bytes")).text);
        print_string_list(parts);
        putchar('\n');
    }
    json_object_put(result);
    return EXIT_OK;
}

static int run(int argc, char **argv)
{
    bool json = false;
    const char *shard_size = NULL;
    int64_t seed = -1;
    string_list paths = {0};
    moiety_conversion conversion = {0};
    const option options[] = {{"--dtype", .text = &conversion.dtype},
                              {"--shard-size", .text = &shard_size},
                              {"--weights-only", .flag = &conversion.weights_only},
                              {"--merge", .flag = &conversion.merge},
                              {"--base", .text = &conversion.base},
                              {"--quantize", .text = &conversion.quantize},
                              {"--experts", .integer = &conversion.experts, .min = 1, .max = 65536},
                              {"--top-k", .integer = &conversion.top_k, .min = 1, .max = 65536},
                              {"--seed", .integer = &seed, .min = 0, .max = 0x1p62},
                              {"--json", .flag = &json},
                              {0}};
    int exit_status = parse_arguments_or_report(&convert_command, argc, argv, options, &paths);
    const double bytes = shard_size ? parse_size(shard_size) : 0;
    if (exit_status == NO_EXIT && isnan(bytes))
        exit_status = usage_error(
            &convert_command, "--shard-size is '%s'; use a size such as 5GB or 200MiB", shard_size);
    if (exit_status == NO_EXIT && !conversion.experts && (conversion.top_k || seed >= 0))
        exit_status =
            usage_error(&convert_command, "--top-k and --seed are for upcycling; add --experts N");
    if (conversion.experts && !conversion.top_k) conversion.top_k = conversion.experts > 1 ? 2 : 1;
    conversion.seed = seed < 0 ? 0 : (uint64_t)seed;
    conversion.shard_bytes = (int64_t)fmin(ceil(bytes), 0x1p62);
    if (exit_status == NO_EXIT)
        exit_status =
            paths.count == 2
                ? convert(paths.items, &conversion, json)
                : usage_error(&convert_command, "name an input folder and a new output folder");
    free(paths.items);
    return exit_status;
}

const command convert_command = {
    "convert", "change a model's dtype or shard size, merge an adapter, or upcycle", help, run};
