/* Tests of choosing experts. */
#include "trial.h"

#define TOLERANCE 1e-6

typedef struct {
    const char *label;
    int64_t tokens, experts, k;
    bool ties;
} route_case;

static const route_case cases[] = {
    {"two of eight", 40, 8, 2},     {"one of five", 9, 5, 1}, {"all of three", 9, 3, 3},
    {"a single expert", 4, 1, 1},   {"no tokens", 0, 4, 2},   {"many experts", 300, 67, 8},
    {"many ties", 50, 19, 4, true},
};

static routing make_routing(trial *t, const route_case *c)
{
    const int64_t rows = c->tokens * c->k;
    return (routing){blank(t, c->tokens, c->experts), blank(t, c->tokens, c->k),
                     room(t, rows, sizeof(int32_t)),  room(t, rows, sizeof(int32_t)),
                     room(t, rows, sizeof(int32_t)),  room(t, rows, sizeof(float)),
                     indices(t, c->experts, 9)};
}

/* Rows must run through the experts in order, and through each one's tokens in order. */
static void check_rows(trial *t, const routing *r, const route_case *c)
{
    int32_t row = 0;
    for (int32_t e = 0; e < c->experts; e++) {
        const int32_t first = row;
        for (int64_t i = 0; i < c->tokens * c->k; i++) {
            if (r->choice[i] != e) continue;
            expect(t, "a row is out of order", r->place[i] == row && r->token[row] == i / c->k);
            expect_same_bits(t, "a row has another's gate", tensor_at(&r->row_gate[row++], 1, 1),
                             tensor_at(&AT(r->gates, i / c->k, i % c->k), 1, 1));
        }
        expect(t, "a count is wrong", r->counts[e] == row - first);
    }
    expect(t, "a choice is no expert", row == c->tokens * c->k);
}

static int64_t rank_of(const float *logits, int64_t experts, int64_t e)
{
    int64_t better = 0;
    for (int64_t other = 0; other < experts; other++)
        better += logits[other] > logits[e] || (logits[other] == logits[e] && other < e);
    return better;
}

/* What the backward pass differentiates: pressure . probs + dgate . gates, for one token. */
static double token_objective(const double *logits, const route_case *c, const int32_t *choice,
                              const float *pressure, const double *dgate)
{
    double all = 0, pressed = 0, chosen = 0, gated = 0;
    for (int64_t e = 0; e < c->experts; e++) {
        all += exp(logits[e]);
        pressed += exp(logits[e]) * pressure[e];
    }
    for (int64_t slot = 0; slot < c->k; slot++) {
        chosen += exp(logits[choice[slot]]);
        gated += exp(logits[choice[slot]]) * dgate[slot];
    }
    return pressed / all + gated / chosen;
}

static void check_backward(trial *t, const routing *r, const route_case *c, tensor logits)
{
    const double step = 1e-5;
    const float *pressure = normal(t, 1, c->experts, 1).data,
                *drow_gate = normal(t, 1, c->tokens * c->k, 1).data;
    double *want = doubles(t, c->tokens * c->experts), *z = doubles(t, c->experts),
           *dgate = doubles(t, c->k);
    for (int64_t token = 0; token < c->tokens; token++) {
        for (int64_t e = 0; e < c->experts; e++) z[e] = AT(logits, token, e);
        for (int64_t slot = 0; slot < c->k; slot++)
            dgate[slot] = drow_gate[r->place[token * c->k + slot]];
        for (int64_t e = 0; c->experts > 1 && e < c->experts; e++) {
            for (int sign = -1; sign <= 1; sign += 2) {
                z[e] = AT(logits, token, e) + sign * step;
                want[token * c->experts + e] +=
                    sign * token_objective(z, c, r->choice + token * c->k, pressure, dgate) /
                    (2 * step);
            }
            z[e] = AT(logits, token, e);
        }
    }
    const tensor dlogits = blank(t, c->tokens, c->experts);
    RUN(t, route_backward, dlogits, r, drow_gate, pressure);
    expect_close(t, "dlogits", dlogits, want, TOLERANCE);
}

static void check_forward(trial *t, const routing *r, const route_case *c, tensor logits)
{
    double *probs = doubles(t, c->tokens * c->experts), *gates = doubles(t, c->tokens * c->k);
    for (int64_t token = 0; token < c->tokens; token++) {
        const float *z = tensor_row(logits, token);
        double all = 0, chosen = 0;
        for (int64_t e = 0; e < c->experts; e++) {
            all += exp((double)z[e]);
            if (rank_of(z, c->experts, e) < c->k) chosen += exp((double)z[e]);
        }
        for (int64_t e = 0; e < c->experts; e++) {
            const int64_t slot = rank_of(z, c->experts, e);
            probs[token * c->experts + e] = exp((double)z[e]) / all;
            if (slot >= c->k) continue;
            gates[token * c->k + slot] = exp((double)z[e]) / chosen;
            expect(t, "not the best experts in order", r->choice[token * c->k + slot] == e);
        }
    }
    expect_close(t, "probs", r->probs, probs, TOLERANCE);
    expect_close(t, "gates", r->gates, gates, TOLERANCE);
}

void test_route(trial *t)
{
    for (const route_case *c = cases; c < cases + COUNT_OF(cases); c++) {
        start_case(t, c->label);
        const tensor logits = normal(t, c->tokens, c->experts, 2);
        for (int64_t i = 0; c->ties && i < c->tokens * c->experts; i++)
            AT(logits, i / c->experts, i % c->experts) =
                roundf(AT(logits, i / c->experts, i % c->experts) / 2);
        const routing r = make_routing(t, c);
        RUN(t, route, &r, logits);
        check_forward(t, &r, c, logits);
        check_rows(t, &r, c);
        check_backward(t, &r, c, logits);

        /* Scores that are not finite must still give each token k different experts. */
        for (int64_t i = 0; i < c->tokens * c->experts; i += 2)
            AT(logits, i / c->experts, i % c->experts) = i % 3 ? NAN : INFINITY;
        RUN(t, route, &r, logits);
        check_rows(t, &r, c);
        for (int64_t i = 0; i < c->tokens * c->k; i++) {
            for (int64_t j = i / c->k * c->k; j < i; j++)
                expect(t, "an expert is chosen twice", r.choice[i] != r.choice[j]);
        }
    }
}

void test_shift_indices(trial *t)
{
    enum { COUNT = 37, BY = 1000 };
    start_case(t, "an odd count");
    int32_t *from = room(t, COUNT, sizeof *from), *to = room(t, COUNT, sizeof *to);
    for (int32_t i = 0; i < COUNT; i++) from[i] = i * i % COUNT;
    RUN(t, shift_indices, to, from, COUNT, BY);
    for (int i = 0; i < COUNT; i++) expect(t, "not shifted", to[i] == from[i] + BY);
}
