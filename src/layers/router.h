/* The router: which experts each token goes to, and with what weight. */
#pragma once

#include "layers/cosine.h"

typedef struct {
    const weight *matrix;         /* [E,D]; for a cosine gate [P,D], which projects the tokens */
    const weight *bias;           /* of that product, or NULL */
    const weight *selection_bias; /* [E], which has no gradient; or NULL */
    cosine_params cosine;         /* all NULL for a linear gate */
} router_params;

/* What a router does only in training. All zero is none of it. */
typedef struct {
    double capacity_factor; /* 0: no choice is dropped */
    bool by_priority;       /* the surest tokens queue first */
    double noise;           /* its deviation on the logits is this over E */
    double jitter;          /* the layer's input is multiplied by 1 - jitter to 1 + jitter */
    bool measures_z;
} router_training;

/* How many choices an expert admits: k * floor(|factor| * ceil(T / E)), as in Tutel. */
int64_t router_capacity(double factor, int64_t tokens, int64_t experts, int64_t top_k);

/* How one micro-batch loaded a layer's experts. The caller provides the host arrays. */
typedef struct {
    int32_t *counts;  /* [COUNT_KINDS][experts] */
    float *prob_sums; /* [experts]: probability, summed over the tokens */
    float z_sum;      /* logsumexp(logits)^2, likewise, if it is measured */
} expert_load;

/* The gradient of the router's losses. */
typedef struct {
    float *probs; /* host, [experts]: of every token's probabilities; NULL: zero */
    float z;      /* of `z_sum` */
} router_loss_grad;

typedef struct {
    tensor x;
    cosine_saved cosine;
    routing routing;
} router_saved;

/* `load` may be NULL. */
void router_forward(const context *cx, const router_params *p, int64_t top_k, scoring rule,
                    const router_training *training, tensor x, expert_load *load,
                    router_saved *saved);

void router_backward(const context *cx, const router_params *p, const router_saved *saved,
                     const float *drow_gate, router_loss_grad aux_loss_grad, tensor dx);
