/* A run's settings. The struct mirrors the run file, which docs/run-file.md describes. */
#pragma once

#include "base/text.h"
#include "formats/json.h"

enum { AUTO = 0, MAX_STEPS = 1000000000 };
enum { DROP_BY_TOKEN, DROP_BY_PRIORITY };

enum { DEVICE_CPU, DEVICE_CUDA };
enum { PRECISION_FP32, PRECISION_BF16 };

struct moiety_run {
    char *path;
    json_object *places; /* of each key that was given: "run.yaml:12" or "override" */
    bool accepts_changes;
    moiety_progress_callback report; /* of tokenizing */
    void *user;
    struct {
        char *from;
        char *config_path;
        json_object *config; /* inline keys, or NULL */
        char *stack_path;
        json_object *stack;       /* inline, or NULL */
        json_object *stack_edits; /* dotted keys within it, or NULL */
        text_list freeze;
    } model;
    struct {
        text_list train, valid, train_labels, valid_labels;
        char *tokenizer, *cache;
        int dtype;
        int64_t seq_len;
        bool shuffle;
    } data;
    struct {
        int64_t steps, epochs, global_batch, micro_batch, seed, eval_every, stop_at;
        int device, precision;
        bool exact;
    } train;
    struct {
        int name, schedule;
        double lr, betas[2], eps, momentum, weight_decay, clip, min_lr, ema;
        int64_t warmup;
    } optimizer;
    struct {
        int balance, drop_order;
        double balance_weight, bias_rate, z_weight, capacity_factor, noise, jitter;
    } router;
    struct {
        int64_t ep, pp, zero, threads;
        bool recompute;
        double timeout;
    } parallel;
    struct {
        char *dir;
        int64_t save_every, keep;
        double save_minutes;
        bool async_save, tensorboard;
    } output;
};

bool run_gives(const moiety_run *run, const char *key);
bool run_overrides(const moiety_run *run, const char *key); /* on the command line */

static inline const char *length_key(const moiety_run *run)
{
    return run->train.epochs ? "train.epochs" : "train.steps";
}

/* Where a key was given or, if it was not, the run file's path. */
const char *run_place(const moiety_run *run, const char *key);

/* If `status` is a failure, puts a key's place and name before the message. Returns `status`. */
moiety_status run_prefix_error(const moiety_run *run, const char *key, moiety_status status,
                               moiety_error *err);

/* Adds the keys that decide a run's result to `settings`, under their dotted names. */
void run_settings(const moiety_run *run, json_object *settings);

/* Likewise with their defaults, which a record from before a key existed implies. */
void run_default_settings(json_object *settings);

/* The keys that all ranks must share, likewise, in a new object. */
json_object *run_shared_settings(const moiety_run *run);
