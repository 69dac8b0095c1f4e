/* The Mixture-of-Experts layer: route each token, run its experts, add their results. */
#pragma once

#include "layers/dispatch.h"
#include "layers/experts.h"
#include "layers/router.h"

typedef struct {
    int64_t experts, top_k;
    int64_t hidden; /* an expert's inner width */
    scoring scoring;
    router_training training;
} moe_spec;

typedef struct {
    router_params router;
    experts_params experts; /* those on this rank */
} moe_params;

/* Has host memory of its own, so that a pass allocates nothing; it serves any number of passes. */
typedef struct {
    expert_load load;
    router_loss_grad aux_loss_grad; /* for the caller to fill before the backward pass */
    dispatch dispatch;
    router_saved router;
    experts_saved experts;
} moe_saved;

/* Free it even after a failure. */
moiety_status moe_saved_init(moe_saved *saved, const moe_spec *spec, const mesh *m,
                             moiety_error *err);
void moe_saved_free(moe_saved *saved);

/* y = moe(x) + skip, in two halves: how much memory the second needs is known only after the first.
 * `skip` may be none. With no `y`, they only fill `saved`. Both passes are collective over the
 * ranks that share the experts. */
void moe_route(const context *cx, const moe_spec *spec, const moe_params *p, tensor x,
               moe_saved *saved);
void moe_apply(const context *cx, const moe_spec *spec, const moe_params *p, tensor skip, tensor y,
               moe_saved *saved);

void moe_backward(const context *cx, const moe_spec *spec, const moe_params *p,
                  const moe_saved *saved, tensor dy, tensor dx);
