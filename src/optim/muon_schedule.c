/* Choosing the owners and the rounds of Muon's tensors. */
#include "optim/muon_schedule.h"

#include <math.h>
#include <stdlib.h>

/* In a round a member owns at most this many elements, or the group's largest tensor, and holds at
 * most twice that. */
enum { CPU_ROUND_ELEMENTS = 2 << 20, GPU_ROUND_ELEMENTS = 16 << 20, NO_ROUND = -1 };

range holders_of(const shard_plan *p, int64_t index)
{
    const bucket *b = bucket_of(p, index);
    const int64_t begin = p->locations[index].offset;
    const int64_t last = begin + param_size(&p->params->entries[index]) - 1;
    const int first = shard_owner(b->size, b->dp_group, begin);
    return (range){first, shard_owner(b->size, b->dp_group, last) - first + 1};
}

range elements_held(const shard_plan *p, int64_t index, int64_t member)
{
    const bucket *b = bucket_of(p, index);
    const range all = {p->locations[index].offset, param_size(&p->params->entries[index])};
    const range held = range_overlap(all, shard_of(b->size, b->dp_group, (int)member));
    return (range){held.begin - all.begin, held.count};
}

typedef struct {
    double work;
    int member;
} member_load;

typedef struct {
    int64_t held, owned; /* the elements of the round that is being filled */
    int64_t sent;        /* the elements of a step */
} member_traffic;

/* ---- Owners ---- */

static bool is_scheduled(const shard_plan *p, int64_t index, bool of_experts)
{
    return bucket_of(p, index)->is_local && (p->params->entries[index].expert >= 0) == of_experts &&
           takes_muon(p->params, index);
}

/* Lists the tensors, and adds the work of each local one to its rank's. */
static void list_tensors(muon_schedule *s, member_load *loads, bool of_experts, bool gpu)
{
    const shard_plan *p = s->plan;
    const int own = group_index(s->any_bucket->dp_group, p->mesh.rank);
    for (int64_t i = 0; i < p->params->count; i++) {
        if (!is_scheduled(p, i, of_experts)) continue;
        const muon_shape shape = muon_shape_of(p->params, i);
        const range holders = holders_of(p, i);
        const muon_tensor t = {i, newton_schulz_work(shape), (int)holders.begin, NO_ROUND};
        if (holders.count > 1) {
            s->split[s->split_count++] = t;
        } else {
            loads[t.owner].work += t.work;
            if (t.owner == own) s->local[s->local_count++] = t;
        }
        const int count = newton_schulz_batch_limit(shape, gpu);
        arena dry = {0};
        arena_alloc(&dry, (size_t)(count * shape.rows * shape.cols) * sizeof(float));
        arena_alloc(&dry, newton_schulz_scratch_bytes(shape, count));
        if (dry.peak > s->scratch_bytes) s->scratch_bytes = dry.peak;
    }
}

/* Restores a heap whose root has the least work, after the load at `at` has grown. */
static void sift_down(member_load *heap, int count, int at)
{
    for (int child; (child = 2 * at + 1) < count; at = child) {
        if (child + 1 < count && heap[child + 1].work < heap[child].work) child++;
        if (heap[at].work <= heap[child].work) return;
        const member_load parent = heap[at];
        heap[at] = heap[child];
        heap[child] = parent;
    }
}

static int costliest_first(const void *left, const void *right)
{
    const muon_tensor *a = left, *b = right;
    if (a->work != b->work) return a->work > b->work ? -1 : 1;
    return (a->index > b->index) - (a->index < b->index);
}

static void choose_owners(muon_schedule *s, member_load *loads, int members)
{
    for (int i = 0; i < members; i++) loads[i].member = i;
    for (int i = members / 2; i >= 0; i--) sift_down(loads, members, i);
    qsort(s->split, (size_t)s->split_count, sizeof *s->split, costliest_first);
    for (muon_tensor *t = s->split; t < s->split + s->split_count; t++) {
        t->owner = loads->member;
        loads->work += t->work;
        sift_down(loads, members, 0);
    }
    for (int i = 0; i < members; i++) s->multiply_adds = fmax(s->multiply_adds, loads[i].work);
}

/* ---- Rounds ---- */

static int64_t size_of(const muon_schedule *s, const muon_tensor *t)
{
    return param_size(&s->plan->params->entries[t->index]);
}

static bool fits(const muon_schedule *s, const muon_tensor *t, const member_traffic *traffic,
                 int64_t limit)
{
    if (traffic[t->owner].owned + size_of(s, t) > limit) return false;
    const range holders = holders_of(s->plan, t->index);
    for (int64_t i = holders.begin; i < range_end(holders); i++) {
        if (traffic[i].held + elements_held(s->plan, t->index, i).count > 2 * limit) return false;
    }
    return true;
}

static void add_to_round(muon_schedule *s, muon_tensor *t, member_traffic *traffic)
{
    t->round = s->rounds;
    traffic[t->owner].owned += size_of(s, t);
    s->owned_elements = max_i64(s->owned_elements, traffic[t->owner].owned);
    const range holders = holders_of(s->plan, t->index);
    for (int64_t i = holders.begin; i < range_end(holders); i++) {
        const int64_t count = elements_held(s->plan, t->index, i).count;
        traffic[i].held += count;
        s->held_elements = max_i64(s->held_elements, traffic[i].held);
        if (i == t->owner) continue;
        traffic[i].sent += count;
        traffic[t->owner].sent += count;
    }
}

static int by_round_and_owner(const void *left, const void *right)
{
    const muon_tensor *a = left, *b = right;
    if (a->round != b->round) return a->round - b->round;
    return a->owner != b->owner ? a->owner - b->owner : costliest_first(left, right);
}

static void choose_rounds(muon_schedule *s, member_traffic *traffic, int members, bool gpu)
{
    muon_tensor *end = s->split + s->split_count;
    int64_t limit = gpu ? GPU_ROUND_ELEMENTS : CPU_ROUND_ELEMENTS;
    for (const muon_tensor *t = s->split; t < end; t++) limit = max_i64(limit, size_of(s, t));
    for (int64_t left = s->split_count; left > 0; s->rounds++) {
        for (int i = 0; i < members; i++) traffic[i].held = traffic[i].owned = 0;
        for (muon_tensor *t = s->split; t < end; t++) {
            if (t->round != NO_ROUND || !fits(s, t, traffic, limit)) continue;
            add_to_round(s, t, traffic);
            left--;
        }
    }
    qsort(s->split, (size_t)s->split_count, sizeof *s->split, by_round_and_owner);
    for (int i = 0; i < members; i++)
        s->sent_bytes = fmax(s->sent_bytes, (double)traffic[i].sent * sizeof(float));
}

moiety_status muon_schedule_init(muon_schedule *s, const shard_plan *p, bool of_experts, bool gpu,
                                 moiety_error *err)
{
    *s = (muon_schedule){p};
    size_t count = 0;
    for (int64_t i = 0; i < p->params->count; i++) {
        if (!is_scheduled(p, i, of_experts)) continue;
        s->any_bucket = bucket_of(p, i);
        count++;
    }
    if (count == 0) return MOIETY_OK;
    const int members = s->any_bucket->dp_group.size;
    s->local = calloc(count, sizeof *s->local);
    s->split = calloc(count, sizeof *s->split);
    member_load *loads = calloc((size_t)members, sizeof *loads);
    member_traffic *traffic = calloc((size_t)members, sizeof *traffic);
    const bool has_memory = s->local && s->split && loads && traffic;
    if (has_memory) {
        list_tensors(s, loads, of_experts, gpu);
        choose_owners(s, loads, members);
        choose_rounds(s, traffic, members, gpu);
    }
    free(loads);
    free(traffic);
    return has_memory ? MOIETY_OK : FAIL_MEMORY(err);
}

void muon_schedule_free(muon_schedule *s)
{
    free(s->local);
    free(s->split);
    *s = (muon_schedule){0};
}
