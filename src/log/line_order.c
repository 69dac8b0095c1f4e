/* Finds the longest increasing subsequence of the steps in a metrics log. */
#include "log/line_order.h"

#include <stdlib.h>

/* Marks a run of bad lines near the end, which could outnumber the good lines after it, as in the
 * steps 1 2 900 901 902 3. The lines after the run must continue from the line before it, and the
 * run's steps must exceed the last step by more than the number of lines. */
static void mark_jump_before_end(int32_t *steps, size_t count)
{
    const int64_t last = steps[count - 1];
    size_t end = count - 1;
    while (end > 0 && steps[end - 1] == steps[end] - 1) end--;
    size_t begin = end;
    while (begin > 0 && steps[begin - 1] > last + (int64_t)count) begin--;
    const int64_t advance = steps[end] - (begin ? (int64_t)steps[begin - 1] : 0);
    if (advance != 1 && advance != (int64_t)(end - begin) + 1) return;
    for (size_t i = begin; i < end; i++) steps[i] = OUT_OF_ORDER;
}

/* Marks a line that repeats the step of the line before it, if that earlier line is in sequence. */
static void mark_repeats(int32_t *steps, size_t count)
{
    for (size_t i = count - 1; i > 0; i--) {
        if (steps[i] == steps[i - 1] && (i == 1 || steps[i - 2] >= steps[i] - 1))
            steps[i] = OUT_OF_ORDER;
    }
}

/* Returns how many of the sorted `tails` are below `step`. */
static int32_t lower_bound(const int32_t *tails, int32_t count, int32_t step)
{
    int32_t low = 0;
    for (int32_t high = count; low < high;) {
        const int32_t middle = low + (high - low) / 2;
        if (tails[middle] < step)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

moiety_status mark_out_of_order(int32_t *steps, size_t count, moiety_error *err)
{
    if (count == 0) return MOIETY_OK;
    /* tails[k] is the lowest step so far that ends an increasing subsequence of k + 1 lines.
     * positions[i] is the index of line i in the longest such subsequence that ends with it. */
    int32_t *tails = calloc(2 * count, sizeof *tails);
    if (!tails) return FAIL_MEMORY(err);
    int32_t *positions = tails + count, length = 0;
    mark_jump_before_end(steps, count);
    mark_repeats(steps, count);
    for (size_t i = 0; i < count; i++) {
        if (steps[i] == OUT_OF_ORDER) continue;
        positions[i] = lower_bound(tails, length, steps[i]);
        tails[positions[i]] = steps[i];
        if (positions[i] == length) length++;
    }
    for (size_t i = count; i-- > 0;) {
        if (steps[i] != OUT_OF_ORDER && positions[i] == length - 1)
            length--;
        else
            steps[i] = OUT_OF_ORDER;
    }
    free(tails);
    return MOIETY_OK;
}
