/* Groups of ranks. */
#pragma once

#include <stdint.h>

/* The `size` ranks first, first + stride, and so on. */
typedef struct {
    int first, stride, size;
} group;

/* The groups in which collectives run. Each kind has its own communicator, even if its members are
 * those of another kind, so that a small collective never queues behind a large one. */
typedef enum {
    OVER_EP,
    OVER_DENSE_DP,
    OVER_EXPERT_DP,
    OVER_TIED_STAGES, /* a rank of the first pipeline stage, and its counterpart in the last */
    OVER_STAGE,       /* the members of OVER_DENSE_DP, for control messages */
    GROUP_KINDS
} group_kind;

static inline int group_rank(group g, int64_t index)
{
    return g.first + (int)index * g.stride;
}

/* Returns a rank's index in the group, or -1 if it is not a member. */
static inline int group_index(group g, int rank)
{
    const int offset = rank - g.first;
    /* NOLINTNEXTLINE(clang-analyzer-core.DivideZero): a stride is at least 1 */
    return offset >= 0 && offset % g.stride == 0 && offset / g.stride < g.size ? offset / g.stride
                                                                               : -1;
}

/* Divides `ranks` ranks into groups of `size` members that are `stride` apart, and returns the
 * group of `rank`. The last groups are smaller if the ranks run out. */
static inline group group_containing(int rank, int stride, int size, int ranks)
{
    const int first = rank - rank % (stride * size) + rank % stride;
    const int available = (ranks - first + stride - 1) / stride;
    return (group){first, stride, available < size ? available : size};
}
