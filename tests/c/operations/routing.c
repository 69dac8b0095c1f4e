/* Tests of the router: the top-k choice, the capacity limit, the rows and the backward pass. */
#include "trial.h"

#define TOLERANCE 1e-6

typedef struct {
    const char *label;
    int64_t tokens, experts, k;
    scoring rule;
    int64_t capacity; /* 0: no limit */
    bool ties, biased, by_priority;
} route_case;

#define SOFTMAX_TOP_K                                                                              \
    {                                                                                              \
        false, true, 1                                                                             \
    }

static const route_case cases[] = {
    {"two of eight", 40, 8, 2, SOFTMAX_TOP_K},
    {"one of five", 9, 5, 1, SOFTMAX_TOP_K},
    {"all of three", 9, 3, 3, SOFTMAX_TOP_K},
    {"a single expert", 4, 1, 1, SOFTMAX_TOP_K},
    {"no tokens", 0, 4, 2, SOFTMAX_TOP_K, 1, .by_priority = true},
    {"many experts", 300, 67, 8, SOFTMAX_TOP_K},
    {"many tokens", 4200, 3, 2, SOFTMAX_TOP_K},
    {"many ties", 50, 19, 4, SOFTMAX_TOP_K, .ties = true},
    {"gates that are not normalised", 30, 7, 2, {false, false, 2.5F}},
    {"a biased softmax", 30, 7, 3, {false, true, 0.5F}, .biased = true},
    {"sigmoids", 30, 21, 3, {true, true, 2.5F}},
    {"a single sigmoid", 30, 1, 1, {true, false, 1}},
    {"groups", 60, 20, 5, {true, true, 1, 5, 2}, .biased = true},
    {"groups that leave no choice", 20, 6, 2, {true, false, 1, 3, 1}, .biased = true},
    {"drops in token order", 50, 5, 2, SOFTMAX_TOP_K, 14},
    {"drops by priority", 50, 5, 3, {false, false, 1}, 17, .by_priority = true},
};

static const route_case best_score_cases[] = {
    {"softmax scores", 60, 20, 5, {false, false, 2, 5, 2, true}},
    {"groups of two", 40, 8, 2, {false, true, 1, 4, 1, true}},
};

static double score_of(const route_case *c, const double *z, int64_t e)
{
    double all = 0;
    for (int64_t other = 0; other < c->experts; other++) all += exp(z[other]);
    return c->rule.sigmoid ? 1 / (1 + exp(-z[e])) : exp(z[e]) / all;
}

static void compute_reference(const route_case *c, const double *z, const int32_t *choice,
                              double *probs, double *gates)
{
    double all = 0, chosen = 0;
    for (int64_t e = 0; e < c->experts; e++) all += probs[e] = score_of(c, z, e);
    for (int64_t slot = 0; slot < c->k; slot++) chosen += probs[choice[slot]];
    for (int64_t slot = 0; slot < c->k; slot++)
        gates[slot] = c->rule.scale * probs[choice[slot]] / (c->rule.normalise ? chosen : 1);
    for (int64_t e = 0; e < c->experts; e++) probs[e] /= all;
}

static int64_t rank_of(const double *values, int64_t count, int64_t i)
{
    int64_t better = 0;
    for (int64_t other = 0; other < count; other++)
        better += values[other] > values[i] || (values[other] == values[i] && other < i);
    return better;
}

static void check_choice(trial *t, const routing *r, const route_case *c, const double *z,
                         const int32_t *choice)
{
    const int64_t groups = max_i64(c->rule.groups, 1), size = c->experts / groups;
    double *choice_scores = doubles(t, c->experts), *group_scores = doubles(t, groups);
    for (int64_t e = 0; e < c->experts; e++)
        choice_scores[e] = score_of(c, z, e) + (r->bias ? r->bias[e] : 0);
    for (int64_t e = 0; e < c->experts; e++) {
        if (rank_of(choice_scores + e / size * size, size, e % size) <
            (c->rule.groups_by_best ? 1 : 2))
            group_scores[e / size] += choice_scores[e];
    }
    for (int64_t e = 0; groups > 1 && e < c->experts; e++) {
        if (rank_of(group_scores, groups, e / size) >= c->rule.top_groups)
            choice_scores[e] = -INFINITY;
    }
    for (int64_t slot = 0; slot < c->k; slot++)
        expect(t, "not the best experts in order",
               rank_of(choice_scores, c->experts, choice[slot]) == slot);
}

/* A choice is admitted if fewer than the capacity are ahead of it at the same expert. */
static void check_capacity(trial *t, const routing *r, const route_case *c)
{
    double *priority = doubles(t, c->tokens);
    for (int64_t i = 0; c->by_priority && i < c->tokens * c->experts; i++)
        priority[i / c->experts] =
            fmax(priority[i / c->experts], AT(r->probs, i / c->experts, i % c->experts));
    int64_t dropped = 0;
    for (int64_t i = 0; i < c->tokens * c->k; i++) {
        int64_t ahead = 0;
        for (int64_t j = 0; c->capacity && j < c->tokens * c->k; j++) {
            const bool sooner =
                rank_of(priority, c->tokens, j / c->k) < rank_of(priority, c->tokens, i / c->k);
            ahead += r->choice[j] == r->choice[i] &&
                     (j % c->k < i % c->k || (j % c->k == i % c->k && sooner));
        }
        expect(t, "the wrong choices are dropped",
               (r->choice_row[i] == NO_ROW) == (c->capacity && ahead >= c->capacity));
        dropped += r->choice_row[i] == NO_ROW;
    }
    expect(t, "the case drops nothing", dropped > 0 || !c->capacity || !c->tokens);
}

/* The rows must be sorted by expert, and within each expert by token. */
static void check_rows(trial *t, const routing *r, const route_case *c)
{
    int32_t row = 0, choices = 0;
    for (int32_t e = 0; e < c->experts; e++) {
        int32_t counts[COUNT_KINDS] = {0};
        for (int64_t i = 0; i < c->tokens * c->k; i++) {
            if (r->choice[i] != e) continue;
            counts[COUNT_CHOSEN]++;
            counts[COUNT_FIRST] += i % c->k == 0;
            if (r->choice_row[i] == NO_ROW) continue;
            counts[COUNT_ROWS]++;
            expect(t, "a row is out of order",
                   r->choice_row[i] == row && r->token[row] == i / c->k);
            expect_same_bits(t, "a row has the wrong gate", tensor_at(&r->row_gate[row++], 1, 1),
                             tensor_at(&AT(r->gates, i / c->k, i % c->k), 1, 1));
        }
        for (int kind = 0; kind < COUNT_KINDS; kind++)
            expect(t, "a count is wrong", r->counts[kind * c->experts + e] == counts[kind]);
        choices += counts[COUNT_CHOSEN];
    }
    expect(t, "a choice is no expert", choices == c->tokens * c->k);
}

/* The backward pass is the gradient of dot(aux_loss_grad, probs) + dot(dgate, gates), which this
 * takes by central differences. */
static void check_numbers(trial *t, const routing *r, const route_case *c)
{
    const double step = 1e-5;
    const int64_t n = c->experts, k = c->k;
    const float *aux_loss_grad = normal(t, 1, n, 1).data,
                *drow = normal(t, 1, c->tokens * k, 1).data;
    double *probs = doubles(t, c->tokens * n), *gates = doubles(t, c->tokens * k),
           *want = doubles(t, c->tokens * n), *z = doubles(t, n);
    for (int64_t token = 0; token < c->tokens; token++) {
        const int32_t *choice = r->choice + token * k, *place = r->choice_row + token * k;
        double *p = probs + token * n, *g = gates + token * k;
        for (int64_t e = 0; e < n; e++) z[e] = AT(r->logits, token, e);
        for (int64_t probe = 0; probe < 2 * n; probe++) {
            const double by = probe % 2 ? step : -step;
            double objective = 0;
            z[probe / 2] += by;
            compute_reference(c, z, choice, p, g);
            z[probe / 2] = AT(r->logits, token, probe / 2);
            for (int64_t e = 0; e < n; e++) objective += p[e] * aux_loss_grad[e];
            for (int64_t slot = 0; slot < k; slot++)
                objective += place[slot] == NO_ROW ? 0 : g[slot] * drow[place[slot]];
            want[token * n + probe / 2] += objective / (2 * by);
        }
        compute_reference(c, z, choice, p, g);
        check_choice(t, r, c, z, choice);
    }
    const tensor dlogits = blank(t, c->tokens, n);
    RUN(t, route_backward, dlogits, r, drow, aux_loss_grad);
    expect_close(t, "probs", r->probs, probs, TOLERANCE);
    expect_close(t, "gates", r->gates, gates, TOLERANCE);
    expect_close(t, "dlogits", dlogits, want, TOLERANCE);
}

static void check_cases(trial *t, const route_case *first, size_t count)
{
    for (const route_case *c = first; c < first + count; c++) {
        start_case(t, c->label);
        const int64_t rows = c->tokens * c->k;
        const tensor logits = normal(t, c->tokens, c->experts, 2);
        for (int64_t i = 0; c->ties && i < c->tokens * c->experts; i++)
            AT(logits, i / c->experts, i % c->experts) =
                roundf(AT(logits, i / c->experts, i % c->experts) / 2);
        routing r = {c->rule, logits, c->biased ? normal(t, 1, c->experts, 0.2).data : NULL};
        r.probs = blank(t, c->tokens, c->experts);
        r.gates = blank(t, c->tokens, c->k);
        r.choice = room(t, rows, sizeof(int32_t));
        r.choice_row = room(t, rows, sizeof(int32_t));
        r.token = room(t, rows, sizeof(int32_t));
        r.row_gate = room(t, rows, sizeof(float));
        r.counts = indices(t, COUNT_KINDS * c->experts, 9);
        const expert_capacity limit = {c->capacity ? c->capacity : c->tokens,
                                       c->by_priority ? room(t, c->tokens, sizeof(int64_t)) : NULL};
        RUN(t, route, &r, limit);
        check_numbers(t, &r, c);
        check_capacity(t, &r, c);
        check_rows(t, &r, c);

        /* Scores that are not finite must still give each token k different experts. */
        for (int64_t i = 0; i < c->tokens * c->experts; i += 2)
            AT(logits, i / c->experts, i % c->experts) = i % 3 ? NAN : INFINITY;
        RUN(t, route, &r, limit);
        check_rows(t, &r, c);
        for (int64_t i = 0; i < rows; i++) {
            for (int64_t j = i / c->k * c->k; j < i; j++)
                expect(t, "an expert is chosen twice", r.choice[i] != r.choice[j]);
        }
    }
}

void test_route(trial *t)
{
    check_cases(t, cases, COUNT_OF(cases));
}

void test_groups_by_best(trial *t)
{
    check_cases(t, best_score_cases, COUNT_OF(best_score_cases));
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
