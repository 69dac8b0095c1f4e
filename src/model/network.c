/* A model as the layers see it. */
#include "model/network.h"

#include <stdlib.h>

moiety_status network_init(network *net, const model_spec *spec, const text_list *freeze, mesh m,
                           moiety_error *err)
{
    *net = (network){0};
    moiety_status status = catalog_init(&net->catalog, spec, err);
    if (!status && freeze) status = catalog_freeze(&net->catalog, freeze, err);
    if (!status) status = placement_init(&net->placement, &net->catalog, m, err);
    if (status) return status;
    const catalog_entry *first = catalog_first_learner(&net->catalog);
    net->first_learning_layer = first->role >= ROLE_FINAL_NORM ? spec->layers : first->layer;
    net->weights = calloc((size_t)net->catalog.count, sizeof *net->weights);
    if (!net->weights) return FAIL_MEMORY(err);
    for (int64_t i = 0; i < net->catalog.count; i++)
        net->weights[i].value =
            tensor_at(NULL, net->catalog.entries[i].rows, net->catalog.entries[i].cols);
    return MOIETY_OK;
}

void network_free(network *net)
{
    placement_free(&net->placement);
    catalog_free(&net->catalog);
    free(net->weights);
    *net = (network){0};
}

void network_bind_values(network *net, const bucket *b, float *values)
{
    const tensor_place *places = net->placement.places;
    for (int64_t i = b->first; i >= 0; i = places[i].next)
        net->weights[i].value.data = values ? values + places[i].at : NULL;
}

void network_bind_sums(network *net, const bucket *b, gradient_sums sums, sum_bound *bounds)
{
    const tensor_place *places = net->placement.places;
    for (int64_t i = b->first; i >= 0; i = places[i].next) {
        void *at = sums.data ? sums_from(sums, places[i].at).data : NULL;
        sink *grad = &net->weights[i].grad;
        *grad = at && !sums.plain ? (sink){.sums = at, .bound = bounds + i, .shift = grad->shift}
                                  : (sink){.plain = at, .shift = grad->shift};
    }
}

void network_bind(network *net, const store *values)
{
    const placement *p = &net->placement;
    for (const bucket *b = p->buckets; b < p->buckets + p->bucket_count; b++) {
        if (b->held && (values->kept == WHOLE || b->holders.size == 1))
            network_bind_values(net, b, store_bucket(values, b, WHOLE));
    }
}
