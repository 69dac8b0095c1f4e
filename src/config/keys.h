/* Reads and validates a config's keys, with transformers' defaults. An error says where the key was
 * set.
 *
 * The reader keeps its first error, so callers need no check after each key. After an error, the
 * functions still return values in range, so that later arithmetic is safe. */
#pragma once

#include "config/config.h"

enum { MAX_SIZE = 1 << 24 };

typedef struct {
    const model_config *config;
    /* The family's defaults. This is NULL for an encoder, which has no family. */
    json_object *defaults;
    text_list *notes;
    moiety_status status;
    moiety_error *err;
    bool exceeds_limit; /* The error is a size above its limit. */
} key_reader;

/* Returns whether the config has the key, even if its value is null. */
bool key_is_given(const key_reader *r, const char *key);

/* These return a key's value, or NULL if the value is null. For a missing key, key_given returns
 * NULL, and key_value returns the family's default. */
json_object *key_given(const key_reader *r, const char *key);
json_object *key_value(const key_reader *r, const char *key);

/* Returns whether the key has an effect. In a language model, it has one if the family's config
 * class has the key, since transformers ignores other keys. In an encoder, it has one if it is
 * set. */
bool key_applies(const key_reader *r, const char *key);

/* Starts the error message "<location><key> is <value>", and returns true so that the caller
 * appends the rest. Returns false if the reader already has an error. */
bool key_start_error(key_reader *r, const char *key);

/* Unless `condition` holds, fails with key_start_error's message followed by the printf
 * arguments. */
#define REQUIRE(r, condition, key, ...)                                                            \
    (!(condition) && key_start_error(r, key) ? error_append((r)->err, __VA_ARGS__) : (void)0)

/* Fails unless an overridden key is known, and suggests a similar key. Every known key must have
 * been passed to nearest_offer. */
void reject_unknown_key(key_reader *r, nearest_word nearest);

/* Returns `key`, after adding a note for the user if the key is missing and its default is used. */
const char *note_if_defaulted(key_reader *r, const char *key);

double key_number(key_reader *r, const char *key, double min);
int64_t key_integer(key_reader *r, const char *key, int64_t min, int64_t max);

/* Like key_integer, but sets `exceeds_limit` if the value is above `limit`. */
int64_t key_bounded_size(key_reader *r, const char *key, int64_t min, int64_t limit);

/* Like key_bounded_size with a minimum of 1, and adds a note if the default is used. */
int64_t key_size(key_reader *r, const char *key, int64_t max);

/* Reads a probability from 0 to 1. Returns 0 if the key is not set. */
float key_dropout_rate(key_reader *r, const char *key);

/* These return `fallback` if the key does not apply. key_integer_or also returns it for null. */
int64_t key_integer_or(key_reader *r, const char *key, int64_t min, int64_t max, int64_t fallback);
double key_number_or(key_reader *r, const char *key, double min, double fallback);
bool key_flag_or(key_reader *r, const char *key, bool fallback);

/* Returns whether the model has an optional part, which its family either fixes or ties to a
 * key. */
bool key_enables_part(key_reader *r, part_switch part);

bool string_equals(const json_object *value, const char *text);

/* Each of these fills a model_spec from the config of one task. */
void describe_language_model(key_reader *r, model_spec *spec);
void describe_classifier(key_reader *r, model_spec *spec);

/* Each of these fills one part of a language model's spec, whose family and sizes must be set. */
void describe_mixers(key_reader *r, model_spec *spec);
void describe_feed_forward(key_reader *r, model_spec *spec);
