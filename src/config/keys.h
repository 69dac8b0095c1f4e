/* Reading a config's keys, with transformers' defaults and with messages that name their place.
 *
 * The first failure sticks, so that a description can be read without a check on every line. After
 * it the readers return values in range, so that later arithmetic is safe. */
#pragma once

#include "config/config.h"

enum { MAX_SIZE = 1 << 24 };

typedef struct {
    const model_config *config;
    json_object *defaults; /* NULL for an encoder, which has no family */
    text_list *notes;
    moiety_status status;
    moiety_error *err;
    bool past_limit; /* the failure is a size above its limit */
} key_reader;

/* Whether the config has the key, even with the value null. */
bool key_is_given(const key_reader *r, const char *key);

/* The config's value: NULL if it is null or left out. key_value takes the default if it is left
 * out. */
json_object *key_given(const key_reader *r, const char *key);
json_object *key_value(const key_reader *r, const char *key);

/* Whether the key applies. In a language model that is whether its family's config has the key,
 * since transformers ignores others. In an encoder it is whether the key is set. */
bool key_applies(const key_reader *r, const char *key);

/* Starts the message "<place><key> is <value>" and says whether to go on with it. */
bool key_complain(key_reader *r, const char *key);

#define REQUIRE(r, holds, key, ...)                                                                \
    (!(holds) && key_complain(r, key) ? error_append((r)->err, __VA_ARGS__) : (void)0)

/* For a typed key, once every known one has been offered. */
void refuse_unless_known(key_reader *r, nearest_word nearest);

/* Returns the key, and remarks on it if it is left out. */
const char *key_noted(key_reader *r, const char *key);

int64_t key_integer(key_reader *r, const char *key, int64_t least, int64_t most);
int64_t key_limited(key_reader *r, const char *key, int64_t least, int64_t limit); /* a size */
int64_t key_size(key_reader *r, const char *key, int64_t most); /* from 1, and noted */
double key_number(key_reader *r, const char *key, double least);

float key_rate(key_reader *r, const char *key); /* of dropout; 0 if it is unset */

/* These give `otherwise` for a key that the family does not have, and the first for null too. */
int64_t key_integer_or(key_reader *r, const char *key, int64_t least, int64_t most,
                       int64_t otherwise);
double key_number_or(key_reader *r, const char *key, double least, double otherwise);
bool key_flag_or(key_reader *r, const char *key, bool otherwise);

/* Whether the model has a part, by its family's switch. */
bool key_switch(key_reader *r, part_switch part);

bool is_text(const json_object *value, const char *text);

/* Each fills a whole description from the config of one task. */
void describe_language_model(key_reader *r, model_spec *spec);
void describe_classifier(key_reader *r, model_spec *spec);

/* Each fills a part of a language model's description, which has its family and sizes already. */
void describe_attention(key_reader *r, model_spec *spec);
void describe_feed_forward(key_reader *r, model_spec *spec);
