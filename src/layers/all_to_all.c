/* The uneven all-to-all. Each expert's rows are a separate message, received directly at their
 * final offset. */
#include "layers/all_to_all.h"

#define TO_THE_EXPERTS "the all-to-all to the experts"
#define FROM_THE_EXPERTS "the all-to-all from the experts"

typedef enum { TO_EXPERTS, FROM_EXPERTS } direction;

static void post(const mesh *m, bool sends, int rank, tensor t, row_span span)
{
    const size_t bytes = dtype_bytes(t.type, span.count * t.cols);
    if (sends)
        mesh_send(m, rank, tensor_element(t, span.begin, 0), bytes);
    else
        mesh_receive(m, rank, tensor_element(t, span.begin, 0), bytes);
}

/* Each rank visits its peers in ring order from itself, so they do not all start with one peer. */
static int peer_at(const mesh *m, const token_dispatcher *d, int step)
{
    return (group_index(d->ep_group, m->rank) + step) % d->ep_group.size;
}

/* Posts one chunk's messages. `token_side` is in the sender's order of rows, and `expert_side` in
 * the receiver's. */
static void post_chunk(const mesh *m, const token_dispatcher *d, int chunk, direction way,
                       tensor token_side, tensor expert_side)
{
    const expert_chunk local = dispatcher_chunk(d, chunk);
    for (int step = 0; step < d->ep_group.size; step++) {
        const int peer = peer_at(m, d, step), rank = group_rank(d->ep_group, peer);
        const range peer_experts = range_part(d->experts, d->ep_group.size, peer);
        const range peer_chunk = range_part(peer_experts.count, d->chunks, chunk);
        for (int64_t e = peer_chunk.begin; e < range_end(peer_chunk); e++)
            post(m, way == TO_EXPERTS, rank, token_side, d->send_spans[peer_experts.begin + e]);
        for (int64_t e = 0; e < local.experts.count; e++)
            post(m, way == FROM_EXPERTS, rank, expert_side,
                 local.segments[peer * local.experts.count + e]);
    }
}

static void post_token_all_gather(const mesh *m, const token_dispatcher *d, tensor own, tensor all)
{
    for (int step = 0; step < d->ep_group.size; step++) {
        const int peer = peer_at(m, d, step), rank = group_rank(d->ep_group, peer);
        post(m, true, rank, own, (row_span){0, (int32_t)own.rows});
        post(m, false, rank, all, d->token_spans[peer]);
    }
}

static void send_and_wait(const context *cx, const token_dispatcher *d, tensor send, tensor recv)
{
    if (!cx->dev) return;
    for (int chunk = 0; chunk < d->chunks; chunk++)
        post_chunk(cx->mesh, d, chunk, TO_EXPERTS, send, recv);
    comm_complete(cx->mesh->world, TO_THE_EXPERTS);
}

void dispatch_token_index(const context *cx, token_dispatcher *d, const routing *r)
{
    d->send_tokens = r->token;
    d->recv_tokens = NULL;
    if (!all_gathers_tokens(d->ep_group.size, r->gates.cols)) return;

    int32_t *recv = alloc_integers(cx->activations, d->recv_rows);
    const size_t mark = cx->scratch->used;
    int32_t *send = alloc_integers(cx->scratch, d->send_rows);
    const int32_t first_token = d->token_spans[group_index(d->ep_group, cx->mesh->rank)].begin;
    COMPUTE(cx, shift_indices, send, d->send_tokens, d->send_rows, first_token);
    /* Each int32 index is sent as a row of one float. */
    send_and_wait(cx, d, tensor_at((float *)send, d->send_rows, 1),
                  tensor_at((float *)recv, d->recv_rows, 1));
    if (comm_lost(cx->mesh->world)) MEMORY(cx, clear, recv, (size_t)d->recv_rows * sizeof *recv);
    cx->scratch->used = mark;
    d->recv_tokens = recv;
}

tensor dispatch_blocking(const context *cx, const token_dispatcher *d, tensor send)
{
    if (d->ep_group.size == 1) return send;
    const tensor recv = alloc_tensor(cx->activations, d->recv_rows, send.cols);
    send_and_wait(cx, d, send, recv);
    return recv;
}

indexed_rows all_to_all_begin(all_to_all *a, const context *cx, const token_dispatcher *d, tensor x,
                              arena *into)
{
    const mesh *m = cx->mesh;
    *a = (all_to_all){.cx = cx, .dispatcher = d, .communicates = cx->dev && d->ep_group.size > 1};
    if (d->ep_group.size == 1) return (indexed_rows){x, d->send_tokens};
    a->overlaps = a->communicates && comm_overlaps(m->world, m->tensors);

    const bool all_gathers = d->recv_tokens;
    const tensor recv =
        alloc_typed(into, x.type, all_gathers ? d->group_tokens : d->recv_rows, x.cols);
    const tensor permuted =
        all_gathers ? NO_TENSOR : alloc_typed(cx->scratch, x.type, d->send_rows, x.cols);
    if (!all_gathers) COMPUTE(cx, combine, permuted, x, d->send_tokens, 1, NO_TENSOR);
    if (all_gathers && a->communicates) post_token_all_gather(m, d, x, recv);
    for (int chunk = 0; a->communicates && chunk < d->chunks; chunk++) {
        if (!all_gathers) post_chunk(m, d, chunk, TO_EXPERTS, permuted, recv);
        if (a->overlaps) a->tickets[chunk] = comm_start(m->world, TO_THE_EXPERTS);
    }
    return (indexed_rows){recv, d->recv_tokens};
}

tensor all_to_all_add_result(all_to_all *a, tensor computed)
{
    if (a->dispatcher->ep_group.size == 1) return computed;
    const tensor returned =
        alloc_typed(a->cx->scratch, computed.type, a->dispatcher->send_rows, computed.cols);
    a->results[a->result_count].computed = computed;
    a->results[a->result_count++].returned = returned;
    return returned;
}

void all_to_all_wait(const all_to_all *a, int chunk)
{
    if (a->overlaps)
        comm_await(a->cx->mesh->world, a->tickets[chunk], TO_THE_EXPERTS);
    else if (a->communicates)
        comm_complete(a->cx->mesh->world, TO_THE_EXPERTS);
}

void all_to_all_send_results(const all_to_all *a, int chunk)
{
    const mesh *m = a->cx->mesh;
    for (int i = 0; a->communicates && i < a->result_count; i++)
        post_chunk(m, a->dispatcher, chunk, FROM_EXPERTS, a->results[i].returned,
                   a->results[i].computed);
    if (a->overlaps) comm_start(m->world, FROM_THE_EXPERTS);
}

void all_to_all_finish(const all_to_all *a)
{
    if (a->communicates) comm_complete(a->cx->mesh->world, FROM_THE_EXPERTS);
}
