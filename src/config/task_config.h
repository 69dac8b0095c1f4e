/* How each task's config is read, saved and recorded. model/task.h says what a task is. */
#pragma once

#include "config/keys.h"

typedef struct {
    void (*describe)(key_reader *r, model_spec *spec);
    json_object *(*for_saving)(const model_config *config,
                               const model_spec *spec);             /* config_for_saving */
    void (*add_settings)(json_object *out, const model_spec *spec); /* model_settings */
    const char *outputs_key;   /* that has the head's number of outputs */
    const char *layers_key;    /* that decides the number of layers */
    const char *layers_phrase; /* starts a message about their size, as "num_hidden_layers makes" */
} task_config;

const task_config *task_config_of(task_kind kind);

json_object *language_model_for_saving(const model_config *config, const model_spec *spec);
json_object *classifier_for_saving(const model_config *config, const model_spec *spec);

void add_language_model_settings(json_object *out, const model_spec *spec);
void add_classifier_settings(json_object *out, const model_spec *spec);
