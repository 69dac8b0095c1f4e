/* The experts under expert parallelism. T tokens, D model width. This rank sends S <= T * top_k
 * rows, and a chunk of its experts receives R.
 *
 * While a chunk is computed, the next chunk's rows and the previous chunk's results travel. */
#include "layers/expert_parallel.h"

#include "comm/collectives.h"

#define TO_THE_EXPERTS "the all-to-all to the experts"
#define FROM_THE_EXPERTS "the all-to-all from the experts"

/* The fields of a row on its way to an expert. The last two are present only if they are needed. */
enum { FIELD_GATE, FIELD_TOKEN, FIELD_KEY, KEY_WORDS = sizeof(random_key) / sizeof(float) };

/* The state of one forward or backward pass. */
typedef struct {
    const context *cx;
    const experts_call *call;
    const token_dispatcher *d;
    const remote_saved *saved;
    bool is_backward;
    packed_rows inputs;   /* [S], if any are sent */
    remote_saved unsaved; /* for the chunks in flight that are not saved */
    /* In backward: all ranks' dy if it is all-gathered, and otherwise the rows of dy that are sent,
     * and those of the chunks in flight. */
    tensor all_dy;
    packed_rows sent_dy, received_dy;
    packed_rows results, returned; /* of the chunks in flight, and [S] */
    ticket gathering, arriving[2], returning[2];
} exchange;

static bool gathers_tokens(const experts_call *call)
{
    return all_gathers_tokens(call->dispatcher->ep, call->routing->gates.cols);
}

static row_format input_format(const experts_call *call)
{
    const bool gathers = gathers_tokens(call);
    return (row_format){call->x.type, gathers ? 0 : call->x.cols,
                        call->spec->dropout != 0 ? FIELD_KEY + KEY_WORDS : 1 + gathers};
}

static row_format vector_format(const experts_call *call, int64_t fields)
{
    return (row_format){call->x.type, call->x.cols, fields};
}

static tensor as_fields(const void *words, int64_t rows, int64_t cols)
{
    return tensor_at((float *)words, rows, cols);
}

/* ---- Sending ---- */

/* Each row takes its RNG key along, so that dropout is the same in any parallel layout. */
static packed_rows pack_inputs(const context *cx, const experts_call *call)
{
    const token_dispatcher *d = call->dispatcher;
    const int64_t rows = d->send_rows;
    const packed_rows p = alloc_packed(cx->scratch, input_format(call), rows);
    const size_t mark = cx->scratch->used;
    move_fields(cx, packed_fields(p, FIELD_GATE, 1), as_fields(call->gates, rows, 1), NULL);
    if (gathers_tokens(call)) {
        int32_t *tokens = alloc_integers(cx->scratch, rows);
        COMPUTE(cx, shift_indices, tokens, call->routing->token, rows,
                (int32_t)(d->ep_rank * d->max_tokens));
        move_fields(cx, packed_fields(p, FIELD_TOKEN, 1), as_fields(tokens, rows, 1), NULL);
    } else {
        COMPUTE(cx, combine, packed_vectors(p), call->x, call->routing->token, 1, NO_TENSOR);
    }
    if (call->spec->dropout != 0) {
        const tensor keys = alloc_tensor(cx->scratch, rows, KEY_WORDS);
        COMPUTE(cx, choice_rng, (void *)keys.data, call->routing, rng_for(cx, RNG_HIDDEN_DROPOUT));
        move_fields(cx, packed_fields(p, FIELD_KEY, KEY_WORDS), keys, NULL);
    }
    cx->scratch->used = mark;
    return p;
}

/* Starts the all-gather of a row for each token. Every rank's part is as long as the longest. */
static tensor gather_tokens(exchange *e, tensor own, arena *into)
{
    const int64_t each = e->d->max_tokens;
    const tensor all = alloc_typed(into, own.type, e->d->ep * each, own.cols);
    const tensor part = tensor_rows(all, e->d->ep_rank * each, own.rows);
    if (!e->cx->dev || each == 0) return all;
    MEMORY(e->cx, copy, part, own);
    const collective c = {.kind = ALL_GATHER,
                          .unit = dtype_bytes(own.type, own.cols),
                          .count = each,
                          .data = all.data,
                          .send = part.data};
    e->gathering = collective_start(e->cx->mesh, OVER_EP, c, "the all-gather of the tokens");
    return all;
}

static ticket start_all_to_all(const exchange *e, packed_rows from, const range *sent,
                               packed_rows to, const range *received, const char *what)
{
    const collective c = {.kind = ALL_TO_ALL,
                          .unit = row_bytes(from.format),
                          .data = to.words.data,
                          .send = from.words.data,
                          .sent = sent,
                          .received = received};
    return e->cx->dev ? collective_start(e->cx->mesh, OVER_EP, c, what) : (ticket){0};
}

/* Returns a round's rows of a buffer that has `each` rows for every chunk in flight. */
static range in_flight(const exchange *e, const chunk_round *r, int64_t each)
{
    return (range){r->number % e->d->chunks_in_flight * each, r->rows};
}

static packed_rows chunk_part(const exchange *e, const chunk_round *r, packed_rows buffer)
{
    return packed_part(buffer, in_flight(e, r, e->d->largest_chunk).begin, r->rows);
}

/* Returns the place of a chunk's received rows and of their activations. */
static remote_saved activations_of(const exchange *e, const chunk_round *r)
{
    const remote_saved *all = r->is_saved ? e->saved : &e->unsaved;
    const int64_t first =
        r->is_saved ? r->first_saved_row : in_flight(e, r, e->d->largest_unsaved_chunk).begin;
    return (remote_saved){.received = packed_part(all->received, first, r->rows),
                          .pre = tensor_rows(all->pre, first, r->rows)};
}

static void start_sending(exchange *e, const chunk_round *r)
{
    const packed_rows to = activations_of(e, r).received;
    ticket *t = &e->arriving[r->number % 2];
    if (!e->is_backward)
        *t = start_all_to_all(e, e->inputs, r->sent, to, r->received, TO_THE_EXPERTS);
    else if (!r->all_are_saved)
        *t = start_all_to_all(e, e->inputs, r->resent, to,
                              r->is_saved ? e->d->no_rows : r->received, TO_THE_EXPERTS);
    if (e->is_backward && !gathers_tokens(e->call))
        *t = start_all_to_all(e, e->sent_dy, r->sent, chunk_part(e, r, e->received_dy), r->received,
                              TO_THE_EXPERTS);
}

/* Puts a chunk's results in the order in which their rows arrived, and starts sending them back. */
static void start_returning(exchange *e, const chunk_round *r, const expert_chunk *experts,
                            tensor vectors, tensor fields)
{
    const context *cx = e->cx;
    const packed_rows results = chunk_part(e, r, e->results);
    const int32_t *order = row_of_each_arrival(cx, r, experts);
    profile_section(cx->dev, SECTION_ROUTING);
    collective_wait(cx->mesh, &e->returning[r->number % 2]);
    COMPUTE(cx, combine, packed_vectors(results), vectors, order, 1, NO_TENSOR);
    if (fields.cols) move_fields(cx, packed_fields(results, 0, 1), fields, order);
    e->returning[r->number % 2] =
        start_all_to_all(e, results, r->received, e->returned, r->sent, FROM_THE_EXPERTS);
}

/* ---- Computing a chunk ---- */

static const void *unpack_field(const context *cx, packed_rows p, int64_t field, int64_t words,
                                const int32_t *arrivals)
{
    const tensor values = alloc_tensor(cx->scratch, p.words.rows, words);
    move_fields(cx, values, packed_fields(p, field, words), arrivals);
    return values.data;
}

/* The experts read the vectors where they have arrived, through an index. */
static experts_saved unpack(const exchange *e, const chunk_round *r, const expert_chunk *experts)
{
    const context *cx = e->cx;
    const remote_saved chunk = activations_of(e, r);
    const int32_t *arrivals = arrival_of_each_row(cx, r, experts);
    expert_rows rows = {.count = r->rows,
                        .x = {packed_vectors(chunk.received), arrivals},
                        .gates = unpack_field(cx, chunk.received, FIELD_GATE, 1, arrivals)};
    if (gathers_tokens(e->call))
        rows.x = (indexed_rows){e->saved->tokens,
                                unpack_field(cx, chunk.received, FIELD_TOKEN, 1, arrivals)};
    if (e->call->spec->dropout != 0)
        rows.rng.row_keys = unpack_field(cx, chunk.received, FIELD_KEY, KEY_WORDS, arrivals);
    return (experts_saved){rows, chunk.pre};
}

static void chunk_forward(exchange *e, const chunk_round *r, const expert_chunk *experts)
{
    const context *cx = e->cx;
    const experts_call *call = e->call;
    const bool needs_results = e->returned.format.width;
    const experts_saved saved = unpack(e, r, experts);
    const tensor out = needs_results ? alloc_activation(cx, cx->scratch, r->rows, call->x.cols)
                                     : NO_TENSOR; /* [R,D] */
    if (r->segments.count && (needs_results || r->is_saved))
        experts_forward(cx, call->spec, call->params, experts, &saved, NO_TENSOR, out);
    if (needs_results) start_returning(e, r, experts, out, NO_TENSOR);
}

static void chunk_backward(exchange *e, const chunk_round *r, const expert_chunk *experts)
{
    const context *cx = e->cx;
    const experts_call *call = e->call;
    const experts_saved saved = unpack(e, r, experts);
    if (!r->is_saved)
        experts_forward(cx, call->spec, call->params, experts, &saved, NO_TENSOR, NO_TENSOR);
    const indexed_rows dout = {
        gathers_tokens(call) ? e->all_dy : packed_vectors(chunk_part(e, r, e->received_dy)),
        saved.rows.x.index};                                                       /* [R,D] */
    const tensor drows = alloc_activation(cx, cx->scratch, r->rows, call->x.cols); /* [R,D] */
    const tensor dgates = alloc_tensor(cx->scratch, r->rows, 1);
    const experts_grad_scratch scratch =
        experts_begin_backward(cx, call->spec, call->params, &saved);
    if (r->segments.count)
        experts_input_grads(cx, call->spec, call->params, experts, &saved, scratch, dout, drows,
                            dgates.data);
    start_returning(e, r, experts, drows, dgates); /* this overlaps the weight gradients */
    if (r->segments.count) experts_param_grads(cx, call->params, experts, &saved, scratch, dout);
}

/* After a failure the received indices are not valid, so nothing more is computed. */
static void run_rounds(exchange *e)
{
    const context *cx = e->cx;
    const size_t mark = cx->scratch->used;
    chunk_round next = dispatcher_first_round(e->d);
    start_sending(e, &next);
    collective_wait(cx->mesh, &e->gathering);
    for (bool is_done = false; !is_done; cx->scratch->used = mark) {
        const chunk_round r = next;
        is_done = r.is_last;
        if (!is_done) {
            next = dispatcher_next_round(e->d, &r);
            start_sending(e, &next);
        }
        collective_wait(cx->mesh, &e->arriving[r.number % 2]);
        if (cx->dev && comm_lost(cx->mesh->world)) return;
        const expert_chunk experts = dispatcher_experts(e->d, r.segments);
        (e->is_backward ? chunk_backward : chunk_forward)(e, &r, &experts);
        profile_section(cx->dev, SECTION_ROUTING);
    }
    for (int i = 0; i < 2; i++) collective_wait(cx->mesh, &e->returning[i]);
}

/* ---- The passes ---- */

static remote_saved alloc_activations(const context *cx, const experts_call *call, arena *a,
                                      int64_t rows)
{
    const packed_rows received = alloc_packed(a, input_format(call), rows);
    return (remote_saved){.received = received,
                          .pre = alloc_gemm_activation(cx, a, rows, up_outputs(call->spec))};
}

static exchange begin_exchange(const context *cx, const experts_call *call,
                               const remote_saved *saved)
{
    const token_dispatcher *d = call->dispatcher;
    return (exchange){.cx = cx,
                      .call = call,
                      .d = d,
                      .saved = saved,
                      .unsaved = alloc_activations(cx, call, cx->scratch,
                                                   d->chunks_in_flight * d->largest_unsaved_chunk)};
}

static packed_rows alloc_in_flight(const exchange *e, row_format format)
{
    return alloc_packed(e->cx->scratch, format, e->d->chunks_in_flight * e->d->largest_chunk);
}

tensor remote_experts_forward(const context *cx, const experts_call *call, bool needs_results,
                              remote_saved *saved)
{
    const token_dispatcher *d = call->dispatcher;
    *saved = alloc_activations(cx, call, cx->activations, d->saved_rows);
    exchange e = begin_exchange(cx, call, saved);
    if (gathers_tokens(call)) saved->tokens = gather_tokens(&e, call->x, cx->activations);
    e.inputs = pack_inputs(cx, call);
    if (needs_results) {
        e.results = alloc_in_flight(&e, vector_format(call, 0));
        e.returned = alloc_packed(cx->scratch, vector_format(call, 0), d->send_rows);
    }
    run_rounds(&e);
    return needs_results ? packed_vectors(e.returned) : NO_TENSOR;
}

static bool resends_inputs(const token_dispatcher *d)
{
    if (d->is_estimate) return d->largest_unsaved_chunk > 0;
    chunk_round r = dispatcher_first_round(d);
    while (r.all_are_saved && !r.is_last) r = dispatcher_next_round(d, &r);
    return !r.all_are_saved;
}

row_grads remote_experts_backward(const context *cx, const experts_call *call,
                                  const remote_saved *saved, tensor dy)
{
    const token_dispatcher *d = call->dispatcher;
    const packed_rows returned = alloc_packed(cx->scratch, vector_format(call, 1), d->send_rows);
    const tensor dgates = alloc_tensor(cx->scratch, d->send_rows, 1);
    const size_t mark = cx->scratch->used;
    exchange e = begin_exchange(cx, call, saved);
    e.is_backward = true;
    e.returned = returned;
    e.results = alloc_in_flight(&e, returned.format);
    if (gathers_tokens(call)) {
        e.all_dy = gather_tokens(&e, dy, cx->scratch);
    } else {
        e.received_dy = alloc_in_flight(&e, vector_format(call, 0));
        e.sent_dy = alloc_packed(cx->scratch, vector_format(call, 0), d->send_rows);
        COMPUTE(cx, combine, packed_vectors(e.sent_dy), dy, call->routing->token, 1, NO_TENSOR);
    }
    if (resends_inputs(d)) e.inputs = pack_inputs(cx, call);
    run_rounds(&e);
    move_fields(cx, dgates, packed_fields(returned, 0, 1), NULL);
    cx->scratch->used = mark;
    return (row_grads){packed_vectors(returned), dgates.data};
}
