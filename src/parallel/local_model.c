/* A model as the layers see it. */
#include "parallel/local_model.h"

#include <stdlib.h>

moiety_status local_model_init(local_model *net, const model_spec *spec, const text_list *freeze,
                               mesh m, moiety_error *err)
{
    *net = (local_model){0};
    moiety_status status = param_table_init(&net->param_table, spec, err);
    if (!status && freeze) status = param_table_freeze(&net->param_table, freeze, err);
    if (!status) status = shard_plan_init(&net->shard_plan, &net->param_table, m, err);
    if (status) return status;
    const param_info *first = first_trainable_param(&net->param_table);
    net->first_trainable_layer = first->role >= ROLE_FINAL_NORM ? spec->layers : first->layer;
    net->weights = calloc((size_t)net->param_table.count, sizeof *net->weights);
    if (!net->weights) return FAIL_MEMORY(err);
    for (int64_t i = 0; i < net->param_table.count; i++)
        net->weights[i].value =
            tensor_at(NULL, net->param_table.entries[i].rows, net->param_table.entries[i].cols);
    return MOIETY_OK;
}

void local_model_free(local_model *net)
{
    shard_plan_free(&net->shard_plan);
    param_table_free(&net->param_table);
    free(net->weights);
    *net = (local_model){0};
}

void local_model_bind_values(local_model *net, const bucket *b, float *values)
{
    const tensor_place *places = net->shard_plan.places;
    for (int64_t i = b->first; i >= 0; i = places[i].next)
        net->weights[i].value.data = values ? values + places[i].at : NULL;
}

void local_model_bind_sums(local_model *net, const bucket *b, grad_buffer sums, grad_bound *bounds)
{
    const tensor_place *places = net->shard_plan.places;
    for (int64_t i = b->first; i >= 0; i = places[i].next) {
        void *at = sums.data ? grad_buffer_from(sums, places[i].at).data : NULL;
        grad_accum *grad = &net->weights[i].grad;
        *grad = at && !sums.fp32
                    ? (grad_accum){.sums = at, .bound = bounds + i, .shift = grad->shift}
                    : (grad_accum){.fp32 = at, .shift = grad->shift};
    }
}

void local_model_bind(local_model *net, const flat_buffer *values)
{
    const shard_plan *p = &net->shard_plan;
    for (const bucket *b = p->buckets; b < p->buckets + p->bucket_count; b++) {
        if (b->held && (values->kept == WHOLE || b->holders.size == 1))
            local_model_bind_values(net, b, flat_buffer_bucket(values, b, WHOLE));
    }
}
