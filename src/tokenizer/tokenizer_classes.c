/* Defines the pipeline that each transformers tokenizer class builds, and chooses among the
 * classes. */
#include "tokenizer/tokenizer_classes.h"

#include "base/integer.h"
#include "tokenizer/components.h"

/* This macro lets JSON text be written without escaping its quotes. */
#define JSON(...) "{" #__VA_ARGS__ "}"
#define METASPACE_CHAR "\xe2\x96\x81"
#define CONTRACTIONS_REGEX "(?i:'s|'t|'re|'ve|'m|'ll|'d)|"
#define WHITE_SPACE_REGEX "|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"

/* ---- Pipelines ---- */

static json_object *byte_level(const json_object *options, bool use_regex)
{
    return JSON_OBJECT({"type", json_object_new_string("ByteLevel")},
                       {"add_prefix_space",
                        json_object_new_boolean(option_flag(options, "add_prefix_space", false))},
                       {"trim_offsets", json_object_new_boolean(true)},
                       {"use_regex", json_object_new_boolean(use_regex)});
}

/* Takes ownership of both arguments. */
static json_object *byte_level_pipeline(json_object *normalizer, json_object *pre_tokenizer)
{
    return JSON_OBJECT({"normalizer", normalizer}, {"pre_tokenizer", pre_tokenizer},
                       {"decoder", byte_level(NULL, true)}, {"model", json_object_new_object()});
}

static json_object *gpt2_pipeline(const json_object *options)
{
    return byte_level_pipeline(NULL, byte_level(options, true));
}

static json_object *neox_pipeline(const json_object *options)
{
    return byte_level_pipeline(JSON_OBJECT({"type", json_object_new_string("NFC")}),
                               byte_level(options, true));
}

static json_object *qwen_pipeline(const json_object *options, const char *regex)
{
    json_object *split =
        JSON_OBJECT({"type", json_object_new_string("Split")},
                    {"pattern", JSON_OBJECT({"Regex", json_object_new_string(regex)})},
                    {"behavior", json_object_new_string("Isolated")},
                    {"invert", json_object_new_boolean(false)});
    return byte_level_pipeline(
        JSON_OBJECT({"type", json_object_new_string("NFC")}),
        JSON_OBJECT({"type", json_object_new_string("Sequence")},
                    {"pretokenizers", JSON_ARRAY(split, byte_level(options, false))}));
}

static json_object *qwen2_pipeline(const json_object *options)
{
    return qwen_pipeline(
        options, CONTRACTIONS_REGEX
        "[^\\r\\n\\p{L}\\p{N}]?\\p{L}+|\\p{N}| ?[^\\s\\p{L}\\p{N}]+[\\r\\n]*" WHITE_SPACE_REGEX);
}

static json_object *qwen3_5_pipeline(const json_object *options)
{
    return qwen_pipeline(options, CONTRACTIONS_REGEX
                         "[^\\r\\n\\p{L}\\p{N}]?[\\p{L}\\p{M}]+|\\p{N}|"
                         " ?[^\\s\\p{L}\\p{M}\\p{N}]+[\\r\\n]*" WHITE_SPACE_REGEX);
}

static json_object *replace_component(const char *text, const char *content)
{
    return JSON_OBJECT({"type", json_object_new_string("Replace")},
                       {"pattern", JSON_OBJECT({"String", json_object_new_string(text)})},
                       {"content", json_object_new_string(content)});
}

static json_object *sentencepiece_decoder(bool strips_space)
{
    json_object *steps = JSON_ARRAY(replace_component(METASPACE_CHAR, " "),
                                    JSON_OBJECT({"type", json_object_new_string("ByteFallback")}),
                                    JSON_OBJECT({"type", json_object_new_string("Fuse")}));
    if (strips_space)
        json_object_array_add(steps, JSON_OBJECT({"type", json_object_new_string("Strip")},
                                                 {"content", json_object_new_string(" ")},
                                                 {"start", json_object_new_int64(1)},
                                                 {"stop", json_object_new_int64(0)}));
    return JSON_OBJECT({"type", json_object_new_string("Sequence")}, {"decoders", steps});
}

static json_object *llama_pipeline(const json_object *options)
{
    const bool add_prefix_space = option_flag(options, "add_prefix_space", true);
    const char *scheme = !add_prefix_space                       ? "never"
                         : option_flag(options, "legacy", false) ? "always"
                                                                 : "first";
    return JSON_OBJECT(
        {"normalizer", NULL},
        {"pre_tokenizer", JSON_OBJECT({"type", json_object_new_string("Metaspace")},
                                      {"replacement", json_object_new_string(METASPACE_CHAR)},
                                      {"prepend_scheme", json_object_new_string(scheme)},
                                      {"split", json_object_new_boolean(false)})},
        {"decoder", sentencepiece_decoder(add_prefix_space)},
        {"model", JSON_OBJECT({"fuse_unk", json_object_new_boolean(true)},
                              {"byte_fallback", json_object_new_boolean(true)})});
}

/* GemmaTokenizer also splits at spaces. That step is omitted, because its normalizer has already
 * replaced every space. */
static json_object *gemma_pipeline(const json_object *options)
{
    json_object *unk_token = token_content(json_object_object_get(options, "unk_token"));
    json_object *model = JSON_OBJECT({"fuse_unk", json_object_new_boolean(true)},
                                     {"byte_fallback", json_object_new_boolean(true)},
                                     {"unk_token", json_object_get(unk_token)});
    return JSON_OBJECT({"normalizer", replace_component(" ", METASPACE_CHAR)},
                       {"pre_tokenizer", NULL}, {"decoder", sentencepiece_decoder(false)},
                       {"model", model});
}

/* clang-format off */
static const char qwen_defaults[] =
    JSON("unk_token": "<|endoftext|>", "eos_token": "<|endoftext|>", "pad_token": "<|endoftext|>");

static const tokenizer_class classes[] = {
    {GENERIC_CLASS, "{}"},
    {"LlamaTokenizer",
     JSON("unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "padding_side": "left"),
     llama_pipeline},
    {"Qwen2Tokenizer", qwen_defaults, qwen2_pipeline, .resets_special_tokens = true},
    {"Qwen3_5Tokenizer", qwen_defaults, qwen3_5_pipeline},
    {"GPT2Tokenizer",
     JSON("unk_token": "<|endoftext|>", "bos_token": "<|endoftext|>", "eos_token": "<|endoftext|>",
          "pad_token": null),
     gpt2_pipeline},
    {"GPTNeoXTokenizer",
     JSON("unk_token": "<|endoftext|>", "bos_token": "<|endoftext|>", "eos_token": "<|endoftext|>",
          "pad_token": "<|padding|>"),
     neox_pipeline, POST_PROCESSOR_DROPPED},
    {"RobertaTokenizer",
     JSON("unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>",
          "cls_token": "<s>", "sep_token": "</s>", "mask_token": "<mask>"),
     gpt2_pipeline, POST_PROCESSOR_CLS_AND_SEP},
    {"GemmaTokenizer",
     JSON("unk_token": "<unk>", "bos_token": "<bos>", "eos_token": "<eos>", "pad_token": "<pad>",
          "mask_token": "<mask>", "padding_side": "left"),
     gemma_pipeline},
};
/* clang-format on */

/* ---- Choosing a class ---- */

/* The class that transformers registers for each model type. A type that is not listed either has
 * no registered class, like llama, or has one whose vocabulary is not BPE and is rejected
 * anyway. */
static const struct {
    const char *class, *model_types;
    bool overrides_declared; /* Whether this class wins over the folder's tokenizer_class. */
} registered_classes[] = {
    {GENERIC_CLASS,
     "arctic aria beam bigbird_pegasus canary chatlm cohere_asr ernie4_5 ernie4_5_moe EvollaModel "
     "flex_olmo fuyu glm glm4 glm4_moe glm4_moe_lite glm4v glm4v_moe glm_image glmasr got_ocr2 "
     "gpt_bigcode gradium_phonon_tts granite granitemoe granitemoehybrid granitemoeshared "
     "h2ovl_chat hyperclovax hyperclovax_vlm internlm2 internlm3 iquestcoder jamba kimi_k25 "
     "kimi_linear kosmos-2 llava llava_next mimo_v2_flash minicpm3 minicpm_ocr minicpmv "
     "minicpmv4_6 minicpmv4_7 minimax_m2 ministral ministral3 mistral mistral3 mistral_large4 "
     "mixtral modernbert modernbert-decoder molmo molmo2 nemo_speechlm nemotron nvfp4 "
     "nystromformer olmo2 olmo3 olmo_hybrid omniasr opencua openvla paddleocr_vl pegasus_x "
     "persimmon phi3 phi3_v phimoe pix2struct pixtral pocket_tts smolvlm stablelm step3_vl umt5 "
     "vipllava voxtral voxtral_realtime xlm-roberta-xl",
     true},
    {"Qwen2Tokenizer", "qwen2", true},
    {"Qwen3_5Tokenizer", "qwen3_5 qwen3_5_moe qwen3_5_moe_text qwen4_exp", true},
    {"GPT2Tokenizer", "hyperclovax_vision_v2", true},
    {"Siglip2Tokenizer", "siglip2", true},
    {"Qwen2Tokenizer",
     "audioflamingo3 colqwen2 cosmos3_omni dots3_note fun_asr_nano hunyuan_vl internvl lighton_ocr "
     "llava_onevision1_5 moss_transcribe_diarize ovis2 qianfan_ocr qwen2_5_omni qwen2_5_vl "
     "qwen2_audio qwen2_moe qwen2_vl qwen3 qwen3_asr qwen3_moe qwen3_next qwen3_omni_moe qwen3_vl "
     "qwen3_vl_moe vibevoice"},
    {"Qwen3_5Tokenizer", "qwen3_5_text qwen4 qwen4_moe qwen4_moe_text qwen4_text"},
    {"GPT2Tokenizer", "blip-2 codegen dbrx emu3 gpt2 gpt_neo gptj instructblip instructblipvideo "
                      "jais2 opt phi starcoder2"},
    {"GPTNeoXTokenizer", "falcon_mamba gpt_neox mamba mamba2 mpt olmo olmoe rwkv xlstm"},
    {"RobertaTokenizer", "bart bridgetower clap data2vec-text florence2 ibert led lilt longformer "
                         "mra mvp roberta roberta-prelayernorm"},
    {"GemmaTokenizer", "diffusion_gemma gemma gemma2 gemma3 gemma3_text gemma3n gemma3n_text "
                       "recurrent_gemma shieldgemma2 t5gemma zaya"},
    {"LlamaTokenizer", "idefics idefics2"},
    {"CodeLlamaTokenizer", "code_llama"},
    {"CohereTokenizer", "aya_vision cohere cohere2"},
    {"BlenderbotTokenizer", "blenderbot"},
    {"DebertaTokenizer", "deberta"},
    {"LukeTokenizer", "luke"},
    {"NllbTokenizer", "nllb nllb-moe"},
    {"WhisperTokenizer", "whisper"},
    {0},
};

static bool has_word(const char *words, const char *word, size_t length)
{
    for (const char *at = words; *at; at += strspn(at, " ")) {
        const size_t size = strcspn(at, " ");
        if (size == length && memcmp(at, word, size) == 0) return true;
        at += size;
    }
    return false;
}

/* Returns the model type's row, or the terminating row if the type is not listed. */
static size_t registered_row(const tokenizer_context *context)
{
    const char *type = context->model_type;
    size_t row = 0;
    while (registered_classes[row].class &&
           !has_word(registered_classes[row].model_types, type, strlen(type)))
        row++;
    return row;
}

/* Whether `name` is in the space-separated list `names`. A "Fast" suffix on `name` is ignored. */
static bool is_class_in(const char *name, const char *names)
{
    const size_t length = strlen(name) - (text_ends_with(name, "Fast") ? strlen("Fast") : 0);
    return has_word(names, name, length);
}

const tokenizer_class *tokenizer_class_find(const char *name)
{
    if (is_class_in(name, "PreTrainedTokenizer TokenizersBackend PythonBackend BloomTokenizer"))
        return classes;
    if (is_class_in(name, "BartTokenizer LEDTokenizer MvpTokenizer")) name = "RobertaTokenizer";
    for (size_t i = 0; i < COUNT_OF(classes); i++) {
        if (is_class_in(name, classes[i].name)) return &classes[i];
    }
    return NULL;
}

static bool has_auto_map(const json_object *config)
{
    const json_object *map = json_object_object_get(config, "auto_map");
    return json_object_is_type(json_object_is_type(map, json_type_object)
                                   ? json_object_object_get(map, "AutoTokenizer")
                                   : map,
                               json_type_array);
}

bool needs_remote_code(const json_object *config, const tokenizer_context *context)
{
    const char *declared = option_text(config, "tokenizer_class").bytes;
    return has_auto_map(config) && !registered_classes[registered_row(context)].class &&
           !(declared && tokenizer_class_find(declared));
}

const char *tokenizer_class_choose(const tokenizer *t, const json_object *config,
                                   const tokenizer_context *context)
{
    const char *declared = option_text(config, "tokenizer_class").bytes;
    if (!declared || !*declared) declared = context->tokenizer_class;
    const size_t row = registered_row(context);
    if (!*declared)
        return registered_classes[row].class ? registered_classes[row].class : GENERIC_CLASS;

    /* Without trust_remote_code, AutoTokenizer uses its built-in class of the declared name. */
    if (has_auto_map(config)) return tokenizer_class_find(declared) ? declared : GENERIC_CLASS;
    if (context->forces_generic_class) return GENERIC_CLASS;
    if (registered_classes[row].overrides_declared) return registered_classes[row].class;
    const tokenizer_file *file = tokenizer_find(t, TOKENIZER_JSON);
    const bool is_mislabeled_llama =
        is_class_in(declared, "LlamaTokenizer") && file && strstr(file->bytes, "\"ByteLevel\"");
    return is_mislabeled_llama ? GENERIC_CLASS : declared;
}
