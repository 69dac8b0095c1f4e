/* The functions that read, save and record the config of each task. model/task.h defines a task. */
#pragma once

#include "config/keys.h"

typedef struct {
    void (*describe)(key_reader *r, model_spec *spec);
    /* Implements config_for_saving. */
    json_object *(*for_saving)(const model_config *config, const model_spec *spec);
    void (*add_settings)(json_object *out, const model_spec *spec); /* Implements model_settings. */
    const char *outputs_key; /* The key for the head's number of outputs. */
    const char *layers_key;  /* The key that determines the number of layers. */
    /* The start of the error for a model that is too large, such as "num_hidden_layers makes". */
    const char *layers_phrase;
} task_config;

const task_config *task_config_of(task_kind kind);

json_object *language_model_for_saving(const model_config *config, const model_spec *spec);
json_object *classifier_for_saving(const model_config *config, const model_spec *spec);

void add_language_model_settings(json_object *out, const model_spec *spec);
void add_classifier_settings(json_object *out, const model_spec *spec);
