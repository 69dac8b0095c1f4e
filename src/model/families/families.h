/* The list of the language model families, and the macros with which this folder defines them. */
#pragma once

#include "model/family.h"

/* clang-format off */
#define EACH_FAMILY(DO) \
    DO(mixtral) \
    DO(qwen2_moe) \
    DO(qwen3_moe) \
    DO(qwen3_next) \
    DO(qwen3_5_moe_text) \
    DO(olmoe) \
    DO(granitemoe) \
    DO(glm4_moe) \
    DO(deepseek_v2) \
    DO(deepseek_v3) \
    DO(glm4_moe_lite) \
    DO(minimax_m2) \
    DO(gpt_oss) \
    DO(gemma4_text) \
    DO(llama) \
    DO(mistral) \
    DO(qwen2) \
    DO(qwen3) \
    DO(qwen3_5_text) \
    DO(granite)

#define JSON(...) "{" #__VA_ARGS__ "}" /* so that quotes need no backslashes */
#define ALWAYS {.always = true}
#define IF(flag) {.key = (flag)}
#define ATTENTION_BIAS .qkv_bias = IF("attention_bias"), .out_bias = IF("attention_bias")
/* clang-format on */

#define DECLARE_FAMILY(name) extern const family name##_family;
EACH_FAMILY(DECLARE_FAMILY)
