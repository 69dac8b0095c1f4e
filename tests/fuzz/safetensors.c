/* Fuzzes a safetensors file, shards with their index, an adapter, and a serialized model. It then
 * runs inspect, convert and diff on them, and generates tokens. */
#include "workloads.h"

#include "checkpoint/file_checksum.h"
#include "formats/json.h"

#include <stdlib.h>

#define SERIALIZED "serialized"
#define ADAPTER_CONFIG "lora/adapter_config.json"

static void fix_up(const char *name, byte_buffer *file)
{
    fill_length(file, 0, sizeof(uint64_t));
    if (strcmp(name, SERIALIZED) != 0) return;
    const uint64_t sum = file_checksum_of(file->bytes, file->size);
    buffer_add(file, &sum, sizeof sum);
}

static bool ignore_token(void *user, int32_t id, const char *text, size_t size)
{
    (void)user, (void)id, (void)text, (void)size;
    return true;
}

static void exercise_model(moiety_model *model)
{
    succeeded(moiety_model_generate(model, "\1", &(moiety_sampling){.max_tokens = 2}, ignore_token,
                                    NULL, &last_error));
    void *bytes;
    size_t size;
    moiety_model *again;
    EXPECT(!moiety_model_serialize(model, &bytes, &size, &last_error));
    EXPECT(!moiety_model_deserialize(&again, bytes, size, 1, &last_error));
    moiety_model_free(again);
    moiety_model_free(model);
    free(bytes);
}

static void exercise_serialized(void)
{
    char *bytes;
    size_t size;
    moiety_model *model;
    EXPECT(!file_read_all(SERIALIZED, 1 << 20, &bytes, &size, &last_error));
    if (succeeded(moiety_model_deserialize(&model, bytes, size, 1, &last_error)))
        exercise_model(model);
    free(bytes);
}

static bool names_local_base(void)
{
    json_object *config;
    json_read_object(&config, ADAPTER_CONFIG, SHORT_JSON, NULL);
    const char *base = json_as_string(json_object_object_get(config, "base_model_name_or_path"));
    const bool is_local = !base || strcmp(base, "in") == 0;
    json_object_put(config);
    return is_local;
}

static void exercise_folder(void)
{
    write_text("in/config.json",
               "{\"model_type\": \"mixtral\", \"vocab_size\": 2, \"hidden_size\": 2, "
               "\"intermediate_size\": 1, \"num_hidden_layers\": 1, \"num_attention_heads\": 1, "
               "\"num_key_value_heads\": 1, \"num_local_experts\": 1, \"num_experts_per_tok\": 1, "
               "\"tie_word_embeddings\": true}");
    const bool has_adapter = path_exists(ADAPTER_CONFIG);
    const char *folder = has_adapter ? "lora" : "in";
    if (has_adapter && !names_local_base()) return;
    char *json;
    check_json_result(moiety_inspect(&json, folder, NULL, NULL, &last_error), &json);
    const moiety_conversion how = {"bf16", .shard_bytes = 32, .merge = has_adapter};
    check_json_result(moiety_convert(&json, folder, "out", &how, NULL, NULL, &last_error), &json);
    const char *other = path_exists("out") ? "out" : "in/a.safetensors";
    check_json_result(moiety_diff(&json, "in", other, NULL, NULL, &last_error), &json);
    moiety_model *model;
    if (succeeded(moiety_model_load(&model, folder, 1, &last_error))) exercise_model(model);
}

static void exercise(void)
{
    (path_exists(SERIALIZED) ? exercise_serialized : exercise_folder)();
}

const fuzz_target target = {NAMES("in/model.safetensors", "in/model.safetensors.index.json",
                                  "in/a.safetensors", "in/b.safetensors", ADAPTER_CONFIG,
                                  "lora/adapter_model.safetensors", "lora/base_model.json",
                                  SERIALIZED),
                            .fix_up = fix_up, .exercise = exercise};
