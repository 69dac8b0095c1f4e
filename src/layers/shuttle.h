/* Tokens on their way to the experts, and results on their way home, while the experts work.
 *
 * Where messages can move meanwhile, the experts work in turns: the later turns' rows arrive, and
 * the earlier turns' results leave, during each. A rank never waits for its results to be taken
 * until all its turns are done. Elsewhere there is one turn, with an exchange before and after it.
 */
#pragma once

#include "layers/dispatch.h"
#include "layers/pacer.h"

enum { MAX_TURNS = 4, MAX_RESULTS = 2 };

/* Between opening and closing, which are collective, nothing else may send or receive, and no
 * memory that it took may be given back. */
typedef struct {
    pacer pace;
    const context *cx;
    const dispatch *d;
    bool travels, overlaps;
    size_t tickets[MAX_TURNS];
    struct {
        tensor home, away;
    } results[MAX_RESULTS];
    int result_count;
} shuttle;

/* Sends x, which has a row for each token. The experts' rows come into memory taken from `into`. */
indexed_rows shuttle_open(shuttle *s, const context *cx, const dispatch *d, tensor x, arena *into);

/* Gives the place at home where the rows that the experts put in `away` will be after closing. */
tensor shuttle_expect(shuttle *s, tensor away);

void shuttle_close(shuttle *s);
