/* The longest rising sequence among the steps of a log's lines. */
#include "log/line_order.h"

#include <stdlib.h>

/* Bad lines near the end can outnumber the good ones after them. They are marked if the last line
 * goes on from an earlier one, and they lie between the two, further ahead than the log is long. */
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

/* A line that only repeats the step before it does not replace a line that is in sequence. */
static void mark_repeats(int32_t *steps, size_t count)
{
    for (size_t i = count - 1; i > 0; i--) {
        if (steps[i] == steps[i - 1] && (i == 1 || steps[i - 2] >= steps[i] - 1))
            steps[i] = OUT_OF_ORDER;
    }
}

/* How many of the rising `ends` are below `step`. */
static int32_t count_below(const int32_t *ends, int32_t count, int32_t step)
{
    int32_t low = 0;
    for (int32_t high = count; low < high;) {
        const int32_t middle = low + (high - low) / 2;
        if (ends[middle] < step)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

moiety_status mark_out_of_order(int32_t *steps, size_t count, moiety_error *err)
{
    if (count == 0) return MOIETY_OK;
    /* ends[k] is the least step that ends a rising sequence of k + 1 lines so far, and places[i] is
     * the number of lines before line i in the longest sequence that it ends. */
    int32_t *ends = calloc(2 * count, sizeof *ends);
    if (!ends) return FAIL_MEMORY(err);
    int32_t *places = ends + count, length = 0;
    mark_jump_before_end(steps, count);
    mark_repeats(steps, count);
    for (size_t i = 0; i < count; i++) {
        if (steps[i] == OUT_OF_ORDER) continue;
        places[i] = count_below(ends, length, steps[i]);
        ends[places[i]] = steps[i];
        if (places[i] == length) length++;
    }
    for (size_t i = count; i-- > 0;) {
        if (steps[i] != OUT_OF_ORDER && places[i] == length - 1)
            length--;
        else
            steps[i] = OUT_OF_ORDER;
    }
    free(ends);
    return MOIETY_OK;
}
