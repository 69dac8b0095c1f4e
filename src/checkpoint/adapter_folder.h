/* Opening a PEFT folder: its options, and the base model that it names. */
#pragma once

#include "checkpoint/parts.h"
#include "config/config.h"
#include "formats/tokenizer.h"
#include "model/param_table.h"

/* How an adapter knows its base model. What is unknown is empty. */
typedef struct {
    file_path name;     /* a name on the Hub, or an absolute path */
    char snapshot[64];  /* for a name on the Hub, the commit that it stood for */
    short_text weights; /* the weights' fingerprint, or RANDOM_WEIGHTS */
    short_text config;  /* the checksum of the model's settings */
} base_identity;

#define RANDOM_WEIGHTS "random"

/* Sets the name under which an adapter finds the model that the user named as `given`, and that
 * is in `folder`. A path is made absolute, so that it works from any directory. */
void base_set_name(base_identity *base, const char *given, const char *folder);

/* The settings that matter only in training are left out. */
short_text base_config_checksum(const model_spec *spec);

/* The content of BASE_RECORD. The name in ADAPTER_CONFIG, which users may edit, wins over its own.
 */
json_object *base_record_to_json(const base_identity *base, dtype quantized_type);
moiety_status base_record_from_json(base_identity *base, dtype *quantized_type,
                                    const json_object *record, moiety_error *err);

/* A zeroed struct stands for no adapter. */
typedef struct {
    file_path folder;
    json_object *config;
    base_identity base;
    dtype trained_over; /* the quantized_type of the run that saved it */
    file_path base_folder;
    const char *base_option; /* how the user names another folder for the base */
    bool unties_head;
} peft_folder;

/* Reads the folder's ADAPTER_CONFIG and BASE_RECORD, and refuses the options that moiety does not
 * compute. Close it even after a failure. */
moiety_status adapter_open(peft_folder *a, const char *folder, moiety_error *err);
void adapter_close(peft_folder *a);

/* Refuses the options that matter only in training, and that moiety does not compute. */
moiety_status adapter_check_training(const peft_folder *a, moiety_error *err);

/* Finds the base's folder: `given`, or if that is NULL, the one that the adapter names. `option` is
 * what the user sets `given` with. */
moiety_status adapter_find_base(peft_folder *a, const char *given, const char *option,
                                moiety_error *err);

/* Fills an empty config from the base and the adapter. Refuses a base whose config has changed. */
moiety_status adapter_read_config(peft_folder *a, model_config *config, moiety_error *err);

/* Reads the adapter's tokenizer. Without a tokenizer.json, its files replace some of the base's. */
moiety_status adapter_read_tokenizer(const peft_folder *a, tokenizer *t, moiety_error *err);

/* These record the fingerprint of the base's config or weights, and refuse one that has changed. */
moiety_status adapter_check_config(peft_folder *a, const model_spec *spec, moiety_error *err);
moiety_status adapter_check_base(peft_folder *a, uint64_t fingerprint, moiety_error *err);

/* Returns whether modules_to_save names a module. */
bool adapter_saves_module(const peft_folder *a, const char *module);
