/* A safetensors file, shards with their index, and a serialized model: on to the tools, and to a
 * model's logits. */
#include "uses.h"

#include "checkpoint/file_sum.h"

#include <stdlib.h>

#define SERIALISED "serialized"

static void complete(const char *name, byte_buffer *file)
{
    fill_length(file, 0, sizeof(uint64_t));
    if (strcmp(name, SERIALISED) != 0) return;
    const uint64_t sum = file_sum_of(file->bytes, file->size);
    buffer_add(file, &sum, sizeof sum);
}

static bool ignore_token(void *user, int32_t id, const char *text, size_t size)
{
    (void)user, (void)id, (void)text, (void)size;
    return true;
}

static void use_model(moiety_model *model)
{
    passes(moiety_model_generate(model, "\1", &(moiety_sampling){.max_tokens = 2}, ignore_token,
                                 NULL, &problem));
    void *bytes;
    size_t size;
    moiety_model *again;
    EXPECT(!moiety_model_serialize(model, &bytes, &size, &problem));
    EXPECT(!moiety_model_deserialize(&again, bytes, size, 1, &problem));
    moiety_model_free(again);
    moiety_model_free(model);
    free(bytes);
}

static void use_serialized(void)
{
    char *bytes;
    size_t size;
    moiety_model *model;
    EXPECT(!file_read_all(SERIALISED, 1 << 20, &bytes, &size, &problem));
    if (passes(moiety_model_deserialize(&model, bytes, size, 1, &problem))) use_model(model);
    free(bytes);
}

static void use_folder(void)
{
    put_text("in/config.json",
             "{\"model_type\": \"mixtral\", \"vocab_size\": 2, \"hidden_size\": 2, "
             "\"intermediate_size\": 1, \"num_hidden_layers\": 1, \"num_attention_heads\": 1, "
             "\"num_key_value_heads\": 1, \"num_local_experts\": 1, \"num_experts_per_tok\": 1, "
             "\"tie_word_embeddings\": true}");
    char *json;
    take_findings(moiety_inspect(&json, "in", NULL, NULL, &problem), &json);
    const moiety_conversion how = {"bf16", .shard_bytes = 32};
    take_findings(moiety_convert(&json, "in", "out", &how, NULL, NULL, &problem), &json);
    const char *other = path_exists("out") ? "out" : "in/a.safetensors";
    take_findings(moiety_diff(&json, "in", other, NULL, NULL, &problem), &json);
    moiety_model *model;
    if (passes(moiety_model_load(&model, "in", 1, &problem))) use_model(model);
}

static void exercise(void)
{
    (path_exists(SERIALISED) ? use_serialized : use_folder)();
}

const fuzz_target target = {NAMES("in/model.safetensors", "in/model.safetensors.index.json",
                                  "in/a.safetensors", "in/b.safetensors", SERIALISED),
                            .complete = complete, .exercise = exercise};
