/* The options with which `generate` and `chat` sample, and the JSON of what they generate. */
#pragma once

#include "command.h"

/* A negative field is an option that was not given. */
typedef struct {
    int64_t max_tokens, top_k, seed;
    double temperature, top_p, min_p, repetition_penalty;
} sampling_options;

#define NO_SAMPLING_OPTIONS ((sampling_options){-1, -1, -1, -1, -1, -1, -1})

/* The entries of a subcommand's `option` table that fill the sampling_options `o`. */
// clang-format off
#define SAMPLING_OPTIONS(o) \
    {"--max-tokens", .integer = &(o).max_tokens, .max = 1 << 24}, \
    {"--temperature", .number = &(o).temperature, .max = 1e6}, \
    {"--top-k", .integer = &(o).top_k, .max = 1 << 24}, \
    {"--top-p", .number = &(o).top_p, .min = 1e-9, .max = 1}, \
    {"--min-p", .number = &(o).min_p, .max = 1}, \
    {"--repetition-penalty", .number = &(o).repetition_penalty, .min = 1e-3, .max = 1e3}, \
    {"--seed", .integer = &(o).seed, .max = 0x1p63}
// clang-format on

/* The help of the options after --temperature. */
#define SAMPLING_OPTIONS_HELP                                                                      \
    "  --top-k K          sample from the K most likely tokens\n"                                  \
    "  --top-p P          sample from the most likely tokens whose probabilities sum to P\n"       \
    "  --min-p P          sample from the tokens with at least P times the largest probability\n"  \
    "  --repetition-penalty R  above 1, makes the tokens that have occurred less likely\n"         \
    "  --seed N           the seed for sampling (default: 0)\n"

/* Whether the options ask for sampling, and not for greedy decoding. */
bool asks_for_sampling(const sampling_options *opts);

/* Replaces the fields of `sampling` for which an option was given. */
void override_sampling(moiety_sampling *sampling, const sampling_options *opts);

/* Returns an object with `prompt`, `text`, `ids`, `finish_reason` and `prompt_tokens`. */
json_object *completion_as_json(const moiety_completion *completion);
