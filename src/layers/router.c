/* The router. T tokens, E experts. */
#include "layers/router.h"

#include <math.h>

static matrices product_of(const router_params *p)
{
    return with_biases(single_matrix(p->matrix, 1), p->bias);
}

static tensor logits_of(const context *cx, const router_params *p, tensor x, router_saved *saved)
{
    const tensor product = alloc_tensor(cx->keep, x.rows, p->matrix->value.rows);
    COMPUTE(cx, linear, product, all_rows(x), product_of(p), NO_TENSOR);
    if (!p->cosine.anchors) return product;
    const tensor logits = alloc_tensor(cx->keep, x.rows, p->cosine.anchors->value.rows);
    cosine_forward(cx, &p->cosine, product, logits, &saved->cosine);
    return logits;
}

int64_t router_capacity(double factor, int64_t tokens, int64_t experts, int64_t top_k)
{
    if (factor == 0) return tokens;
    const double each = floor(fabs(factor) * (double)ceil_div(tokens, experts));
    return top_k * (int64_t)fmin(each, (double)tokens);
}

static expert_capacity admission_of(const context *cx, const router_training *training,
                                    const routing *r)
{
    const int64_t tokens = r->logits.rows;
    const bool sorts = training->by_priority && training->capacity_factor != 0;
    return (expert_capacity){
        router_capacity(training->capacity_factor, tokens, r->logits.cols, r->gates.cols),
        sorts ? arena_alloc(cx->work, (size_t)tokens * sizeof(int64_t)) : NULL};
}

static void fetch_sums(const context *cx, float *host, tensor x)
{
    float *sums = alloc_floats(cx->work, x.cols);
    MOVE(cx, clear, sums, (size_t)x.cols * sizeof *sums);
    COMPUTE(cx, sum_rows, (grad_accum){.fp32 = sums}, x);
    MOVE(cx, download_async, host, sums, (size_t)x.cols * sizeof *sums);
}

/* The one place in a layer where the host has to wait for the device. */
static void report_load(const context *cx, const routing *r, bool measures_z, expert_load *load)
{
    fetch_sums(cx, load->prob_sums, r->probs);
    load->z_sum = 0;
    if (measures_z) {
        const tensor losses = alloc_tensor(cx->work, r->logits.rows, 1);
        COMPUTE(cx, z_loss, losses.data, NO_TENSOR, r->logits, 0);
        fetch_sums(cx, &load->z_sum, losses);
    }
    MOVE(cx, download, load->counts, r->counts,
         (size_t)(COUNT_KINDS * r->probs.cols) * sizeof *r->counts);
}

void router_forward(const context *cx, const router_params *p, int64_t top_k, scoring rule,
                    const router_training *training, tensor x, expert_load *load,
                    router_saved *saved)
{
    routing *r = &saved->routing;
    profile_section(cx->dev, SECTION_ROUTING);
    saved->x = x;
    r->scoring = rule;
    r->logits = logits_of(cx, p, x, saved); /* [T,E] */
    r->bias = p->selection_bias ? p->selection_bias->value.data : NULL;

    const int64_t tokens = x.rows, experts = r->logits.cols, rows = tokens * top_k;
    r->probs = alloc_tensor(cx->keep, tokens, experts);
    r->gates = alloc_tensor(cx->keep, tokens, top_k);
    r->choice = alloc_integers(cx->keep, rows);
    r->place = alloc_integers(cx->keep, rows);
    r->token = alloc_integers(cx->keep, rows);
    r->row_gate = alloc_floats(cx->keep, rows);
    r->counts = alloc_integers(cx->keep, COUNT_KINDS * experts);

    const size_t mark = cx->work->used;
    const expert_capacity limit = admission_of(cx, training, r);
    if (training->noise != 0)
        COMPUTE(cx, apply_noise, NOISE_GAUSSIAN, r->logits, r->logits,
                (float)(training->noise / (double)experts), rng_for(cx, SITE_NOISE));
    COMPUTE(cx, route, r, limit);
    if (load) report_load(cx, r, training->measures_z, load);
    cx->work->used = mark;
}

void router_backward(const context *cx, const router_params *p, const router_saved *saved,
                     const float *drow_gate, router_loss_grad aux_loss_grad, tensor dx)
{
    const routing *r = &saved->routing;
    const size_t mark = cx->work->used, bytes = (size_t)r->logits.cols * sizeof(float);
    const tensor dlogits = alloc_tensor(cx->work, dx.rows, r->logits.cols);
    float *dprobs = alloc_floats(cx->work, dlogits.cols);
    profile_section(cx->dev, SECTION_ROUTING);
    if (aux_loss_grad.probs)
        MOVE(cx, upload, dprobs, aux_loss_grad.probs, bytes);
    else
        MOVE(cx, clear, dprobs, bytes);
    COMPUTE(cx, route_backward, dlogits, r, drow_gate, dprobs);
    if (aux_loss_grad.z != 0) COMPUTE(cx, z_loss, NULL, dlogits, r->logits, aux_loss_grad.z);

    tensor dproduct = dlogits;
    if (p->cosine.anchors) {
        dproduct = alloc_tensor(cx->work, dx.rows, p->matrix->value.rows);
        cosine_backward(cx, &p->cosine, &saved->cosine, dlogits, dproduct);
    }
    add_gradients(cx, product_of(p), all_rows(dproduct), all_rows(saved->x));
    COMPUTE(cx, linear_backward, dx, all_rows(dproduct), product_of(p));
    cx->work->used = mark;
}
