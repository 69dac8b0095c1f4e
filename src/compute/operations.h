/* The arithmetic that a device provides. This table is all that the layers know of a device.
 *
 * Every operation promises that a row's result depends on no other row that shares the call, and
 * that sums run in an order fixed by the shapes alone. On a GPU the products fall short of the
 * first promise: there a result also depends on how many rows its segment has. Pointers are to
 * device memory unless marked "host". Outputs overlap no input unless marked "in place". Any count
 * of rows may be zero. */
#pragma once

#include "base/exact_sum.h"
#include "base/random.h"
#include "compute/tensor.h"

#include <assert.h>

typedef struct device device;

typedef struct {
    int32_t begin, count;
} row_span;

/* Matrices that each multiply their own span of rows. A matrix is `parts` weights stacked along
 * their outputs, as queries, keys and values are. All matrices have the same shape. */
typedef struct {
    const weight *weights; /* host, [count][parts] */
    int parts;
    int count;
    const row_span *spans;  /* host, [count]; NULL for a single matrix that takes every row */
    const weight *biases;   /* host, [count][parts], each one row; or NULL */
    const float *bias_gate; /* what each row's bias is multiplied by; NULL: 1 */
    /* Host, [sources][count]: each span cut into parts, whose results must be those of a call that
     * has only that part; or NULL. Not for gradients. */
    const row_span *segments;
    int sources;
} matrices;

enum { MAX_PARTS = 3 };

static inline row_span span_of(matrices w, int64_t matrix, int64_t rows)
{
    return w.spans ? w.spans[matrix] : (row_span){0, (int32_t)rows};
}

static inline matrices single_matrix(const weight *weights, int parts)
{
    return (matrices){weights, parts, 1};
}

static inline matrices with_biases(matrices w, const weight *biases)
{
    w.biases = biases;
    return w;
}

/* Lets the gradient of a single weight be summed over several calls, on a CPU with the bits of one
 * call. */
typedef struct {
    tensor partial; /* shaped like the weight; needed to resume or hold */
    bool resume;    /* go on from `partial` rather than from zero */
    bool hold;      /* leave the result in `partial` rather than add it to the sink */
    /* Without those, for any weights: their sinks are plain and hold nothing yet, so write them. */
    bool overwrite;
} grad_chunking;

#define WHOLE_GRADIENT ((grad_chunking){0})

enum { MAX_HEAD_DIM = 2048, MAX_EXPERTS = 65536 };

/* A row draws by its sequence's number and its place in it, and so alike in any batch. */
typedef struct {
    random_key key;
    int64_t first;                      /* added to each `sequence` */
    const int32_t *sequence, *position; /* of each row */
    const random_key *made;             /* or else each row's own key, from `choice_rng` */
} row_rng;

enum { NO_ROW = -1 };

/* Attention within each of several sequences that lie one after another. */
typedef struct {
    int64_t heads, kv_heads, head_dim;
    int64_t window; /* a query sees itself and window - 1 keys before it; 0: all */
    int64_t sequences;
    const int32_t *starts; /* host, [sequences + 1]: the first row of each */
    int64_t past;          /* with one sequence: how many keys lie before its first query */
    tensor q, k, v;        /* [T, heads * head_dim], [past + T, kv_heads * head_dim] twice */
    tensor out;            /* like q */
    tensor stats;          /* [T, 2 * heads]: what backward needs to rebuild the probabilities */
    float scale;           /* of the scores */
    bool bidirectional;    /* a query also sees as many keys after it; otherwise none */
    /* [T]: no query sees a key that has NO_ROW here, and one that sees none gives zeros. NULL: no
     * key is padding. */
    const int32_t *key_padding_mask;
    float dropout; /* of the probabilities */
    row_rng keys;  /* of the queries, for that */
} attention_problem;

/* How a token's logits become its choice of experts, and their gates. */
typedef struct scoring {
    bool sigmoid;   /* of each logit is its score; otherwise their softmax is */
    bool normalise; /* the chosen scores are divided by their sum */
    float scale;    /* and then multiplied by this, which is not zero */
    /* With several groups, which are runs of two or more experts, the choice is within the
     * `top_groups` whose best two add up to most. */
    int64_t groups, top_groups;
} scoring;

/* Each expert has a count of its rows, of the choices that it got before any was dropped, and of
 * the first choices among those. */
enum { COUNT_ROWS, COUNT_CHOSEN, COUNT_FIRST, COUNT_KINDS };

/* T tokens, each of which chooses the best k of E experts. The R <= T * k choices that are admitted
 * are rows, sorted by expert and then by token. The first three fields are given. */
typedef struct {
    struct scoring scoring;
    tensor logits;     /* [T,E] */
    const float *bias; /* [E]: added to the scores for choosing, and for nothing else; or NULL */

    tensor probs;    /* [T,E]: the scores over their sum */
    tensor gates;    /* [T,k] */
    int32_t *choice; /* [T,k] experts, best first; ties go to the lower index */
    int32_t *place;  /* [T,k] the row of each choice, or NO_ROW */
    int32_t *token;  /* [R] the token of each row */
    float *row_gate; /* [R] */
    int32_t *counts; /* [COUNT_KINDS][E] */
} routing;

/* All first choices queue for their experts before any second one, and so on. */
typedef struct {
    int64_t capacity; /* an expert admits this many */
    /* Room for [T]. With it tokens queue by their largest probability, and without it in order. */
    int64_t *order;
} expert_capacity;

/* Python's ACTIVATIONS names these in the same order. */
typedef enum {
    ACTIVATION_SWIGLU, /* silu(a) * b, of a row [a, b] */
    ACTIVATION_RELU,
    ACTIVATION_GELU,
    ACTIVATION_GELU_TANH,
    ACTIVATION_SILU,
    ACTIVATION_LEAKY_RELU, /* with a slope of 0.01 below zero */
    ACTIVATION_SQUARED_RELU,
    ACTIVATION_STAR_RELU, /* 0.8944 * relu(a)^2 - 0.4472 */
    ACTIVATION_SMELU,     /* (a + 2)^2 / 8 from -2 to 2, and a ReLU outside */
    ACTIVATION_COUNT,
} activation;

typedef enum {
    NOISE_GAUSSIAN, /* x + size * a standard normal */
    NOISE_JITTER,   /* x * a uniform from 1 - size to 1 + size */
    NOISE_DROPOUT,  /* 0 with the chance `size`, and otherwise x / (1 - size) */
} noise_kind;

/* A run of one weight's elements with their state. `first` and `second` are Adam's moments; SGD
 * keeps its momentum, if it has any, in `first`. */
typedef struct {
    float *value, *first, *second;
    grad_buffer sums;
    int64_t count;
} update_range;

typedef struct {
    float grad_scale; /* clipping */
    float keep;       /* 1 - lr * weight decay */
    float beta1, beta2, one_minus_beta1, one_minus_beta2;
    float step_size;   /* lr / (1 - beta1^t) */
    float second_root; /* 1 / sqrt(1 - beta2^t) */
    float eps;
} adamw_rule;

typedef struct {
    float grad_scale, lr, weight_decay, momentum;
} sgd_rule;

/* A smaller moment becomes zero, on every device alike. */
#define TINY_MOMENT 0x1p-120F

/* For `direction`. */
#define SHORTEST_LENGTH 1e-12F
#define LARGEST_LOG_LENGTH 4.60517019F /* ln 100 */

enum {
    NORM_BLOCK_ROWS = 64, /* rows whose gain gradients a norm's backward pass sums together */
    SUMS_BLOCK = 1024,    /* elements whose squares sum_squares rounds together */
};

typedef struct {
    /* y = x W^T + bias + add, where `add` may be none. */
    void (*linear)(device *dev, tensor y, indexed_rows x, matrices w, tensor add);
    /* dx = dy W */
    void (*linear_backward)(device *dev, tensor dx, indexed_rows dy, matrices w);
    /* Adds dy^T x over each matrix's rows, as one share, to its weights' sinks. */
    void (*linear_gradient)(device *dev, matrices w, indexed_rows dy, indexed_rows x,
                            grad_chunking carry);
    /* Likewise for the biases, which it must have. */
    void (*bias_gradient)(device *dev, matrices w, indexed_rows dy);

    void (*embed)(device *dev, tensor y, tensor table, const int32_t *ids);
    /* Id `skip` gets no gradient. `work` holds table rows + dy rows integers. */
    void (*embed_gradient)(device *dev, const weight *table, tensor dy, const int32_t *ids,
                           int32_t skip, int32_t *work);

    /* y = x * scale * gain, with scale = 1 / sqrt(mean(x^2) + eps) kept for backward. A row that is
     * several times as wide as the gain is that many heads, each with a scale of its own. */
    void (*rms_norm)(device *dev, tensor y, float *scale, tensor x, tensor gain, float eps);
    /* dx includes `add`, which may be none, or dx itself. `gain_parts` gets a row per
     * NORM_BLOCK_ROWS rows. */
    void (*rms_norm_backward)(device *dev, tensor dx, tensor gain_parts, tensor dy, tensor x,
                              const float *scale, tensor gain, tensor add);
    /* y = (x - mean) * scale * gain + bias, with scale = 1 / sqrt(variance + eps). Each row's mean
     * and scale are kept in `stats`. */
    void (*layer_norm)(device *dev, tensor y, float *stats, tensor x, tensor gain, tensor bias,
                       float eps);
    /* As for rms_norm. A row of `parts` has the gain's gradient, and then the bias's. */
    void (*layer_norm_backward)(device *dev, tensor dx, tensor parts, tensor dy, tensor x,
                                const float *stats, tensor gain, tensor add);
    /* Adds the sum of the rows, as one share, to the sink. */
    void (*sum_rows)(device *dev, grad_accum out, tensor x);
    /* y = x * factor + add, where `add` may be none. In place if y is either. */
    void (*scale)(device *dev, tensor y, tensor x, float factor, tensor add);
    /* May be in place. */
    void (*apply_noise)(device *dev, noise_kind kind, tensor y, tensor x, float size, row_rng keys);
    /* Gives each of a routing's rows a key of its own, from that of its token. */
    void (*choice_rng)(device *dev, random_key *made, const routing *r, row_rng keys);

    /* In place, turns each head of x by its row's position. A row of `angles` holds cosines,
     * then as many sines, and a head's elements past those stay. Backward is the turn in reverse.
     */
    void (*apply_rope)(device *dev, tensor x, int64_t head_dim, tensor angles,
                       const int32_t *positions, bool reverse);
    void (*attention)(device *dev, const attention_problem *p);
    void (*attention_backward)(device *dev, const attention_problem *p, tensor dout, tensor dq,
                               tensor dk, tensor dv);

    /* Fills the results in `r`. */
    void (*route)(device *dev, const routing *r, expert_capacity limit);
    /* `pressure` [E] is the gradient that every token's probabilities get from a balance loss. */
    void (*route_backward)(device *dev, tensor dlogits, const routing *r, const float *drow_gate,
                           const float *aux_loss_grad);
    /* Gives each row's logsumexp(logits)^2, and adds `scale` times its gradient to `dlogits`.
     * Either may be left out. */
    void (*z_loss)(device *dev, float *losses, tensor dlogits, tensor logits, float scale);
    /* Scales each row to the length min(exp(*log_length), 100), or with NULL to 1. */
    void (*l2_normalize)(device *dev, tensor y, tensor x, const float *log_length);
    /* With a `log_length`, `dlog_length` gets each row's part of its gradient. */
    void (*l2_normalize_backward)(device *dev, tensor dx, float *dlog_length, tensor dy, tensor x,
                                  const float *log_length);
    /* y[t] = rows[place[t][0]] + ... + rows[place[t][k-1]] + add[t], where `add` may be none and
     * NO_ROW adds zero. */
    void (*combine)(device *dev, tensor y, tensor rows, const int32_t *place, int64_t k,
                    tensor add);
    /* to[i] = from[i] + by */
    void (*shift_indices)(device *dev, int32_t *to, const int32_t *from, int64_t count, int32_t by);

    /* hidden = activation(pre) * gate[row]. `gate` may be NULL for 1, and `dgate` with it. */
    void (*activate)(device *dev, activation kind, tensor hidden, tensor pre, const float *gate);
    /* In place, `hidden` comes as its gradient and leaves as the forward value. */
    void (*activate_backward)(device *dev, activation kind, tensor dpre, float *dgate,
                              tensor hidden, tensor pre, const float *gate);

    /* Gives each row's loss and, in place, turns logits into `scale` times their gradient. `hits`,
     * unless NULL, gets 1 where the target's is the first of the largest logits, and else 0. */
    void (*cross_entropy)(device *dev, float *losses, int32_t *hits, tensor logits,
                          const int32_t *targets, float scale);

    /* Elements `first` onward of the key's normal sequence. */
    void (*fill_normal)(device *dev, float *out, int64_t count, random_key key, int64_t first,
                        double deviation);
    /* to += from, for gradient sums. Those of a spoiled gradient may wrap round. */
    void (*add_grads)(device *dev, grad_buffer to, grad_buffer from, int64_t count);
    /* Adds the squares of gradient sums, from the start of a block on, to `total`. */
    void (*sum_squares)(device *dev, exact_sum *total, grad_buffer sums, int64_t count);
    /* Both leave the sums zero. */
    void (*adamw)(device *dev, update_range range, const adamw_rule *rule);
    void (*sgd)(device *dev, update_range range, const sgd_rule *rule);
    /* average += share * (value - average) */
    void (*ema_update)(device *dev, float *ema, const float *value, int64_t count, float share);
} operations;

/* In the table's order. Each device declares its functions and fills its table from this. */
// clang-format off
#define EACH_OPERATION(DO) \
    DO(linear) DO(linear_backward) DO(linear_gradient) DO(bias_gradient) DO(embed) \
    DO(embed_gradient) DO(rms_norm) DO(rms_norm_backward) DO(layer_norm) DO(layer_norm_backward) \
    DO(sum_rows) DO(scale) DO(apply_noise) DO(choice_rng) DO(apply_rope) DO(attention) \
    DO(attention_backward) DO(route) DO(route_backward) DO(z_loss) DO(l2_normalize) \
    DO(l2_normalize_backward) DO(combine) DO(shift_indices) DO(activate) DO(activate_backward) \
    DO(cross_entropy) DO(fill_normal) DO(add_grads) DO(sum_squares) DO(adamw) DO(sgd) DO(ema_update)
// clang-format on

#define ONE_BYTE(entry) char entry;
typedef struct {
    EACH_OPERATION(ONE_BYTE)
} listed_operations;
static_assert(sizeof(listed_operations) == sizeof(operations) / sizeof(void (*)(void)),
              "a new operation goes into EACH_OPERATION too");
