/* A task: the embedding, head and loss of a model. A language model embeds tokens and predicts
 * the next ones. An image classifier embeds patches and predicts a class.
 *
 * Other code uses a task only through the `task` struct. config/task_config.h reads a task's
 * config, and train/data_source.h opens its data. */
#pragma once

#include "model/head.h"

typedef struct {
    const weight *tokens;                  /* a language model's embedding table */
    linear_params patches;                 /* a classifier's patch embedding */
    const weight *class_token, *positions; /* a classifier's; each may be NULL */
    tensor position_table; /* constant; the stage allocates it; see task.position_table_cols */
} input_embedding;

typedef enum { INPUT_TEXT, INPUT_IMAGES } input_kind;

typedef struct {
    input_kind input;
    /* Each sequence has one target, a class, and accuracy is reported beside the loss. */
    bool classifies;
    /* The saved names of the two tensors that `tie_word_embeddings` makes one, or NULL. */
    const char *tied_embedding_name, *tied_head_name;

    block_spec (*block_at)(const model_spec *spec, int64_t layer);
    /* Returns the number of tokens that every sequence has, or 0 if the run file sets it. */
    int64_t (*fixed_length)(const model_spec *spec);
    /* Returns the columns of the sinusoidal position table, or 0 if there is none. */
    int64_t (*position_table_cols)(const model_spec *spec);

    input_embedding (*declare_embedding)(param_scope scope, const model_spec *spec);
    output_head (*declare_head)(param_scope scope, const model_spec *spec,
                                const input_embedding *e);

    /* Writes `mb->x` from the batch. */
    void (*embed)(const model_spec *spec, const input_embedding *e, microbatch *mb);
    /* Accumulates the embedding's gradients from `mb->d`, which it overwrites. */
    void (*embed_backward)(const model_spec *spec, const input_embedding *e, const microbatch *mb);
    /* Computes the losses of `mb->y`. Unless dy is NO_TENSOR, it also backpropagates `scale` times
     * their sum to dy and to the head's parameters. */
    void (*compute_loss)(const model_spec *spec, const output_head *h, microbatch *mb, float scale,
                         tensor dy, loss_totals *totals);
} task;

extern const task language_model_task, image_classifier_task;

const task *task_of(const model_spec *spec);

static inline block_spec block_at(const model_spec *spec, int64_t layer)
{
    return task_of(spec)->block_at(spec, layer);
}

/* Returns how many of the tokens of `count` sequences can have a target. */
static inline int64_t most_targets(const model_spec *spec, int64_t count, int64_t length)
{
    return task_of(spec)->classifies ? count : count * length;
}

/* Returns the columns of what one block hands to the next. */
static inline int64_t stream_cols(const model_spec *spec)
{
    return (block_at(spec, 0).reversible ? 2 : 1) * spec->width;
}
