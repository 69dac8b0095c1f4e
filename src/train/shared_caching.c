/* Dividing the work of tokenizing and scanning among the ranks.
 *
 * Ranks that see the same files and the same cache folder form a group: all ranks on a shared file
 * system, and otherwise those of one machine. Each rank of a group derives the same list of missing
 * parts, and the same owner for each. The results reach the other ranks through the cache. */
#include "train/shared_caching.h"

#include "base/folder.h"
#include "base/machine.h"
#include "data/cache.h"

#include <math.h>
#include <stdlib.h>
#include <unistd.h>

#define WAIT "the wait for the data to be tokenized"

enum { PARTS_PER_RANK = 2 };

/* A file that has parts to be made. */
typedef struct {
    const char *path;
    int side;
    record_split split;
    int64_t size;
    int part_count; /* 0 until it is chosen */
    bool is_divisible;
} file_work;

typedef struct {
    data_loader *loader;
    const moiety_run *run;
    moiety_comm *world;
    int member, members; /* this rank's index in its group, and the group's size */
    byte_buffer work;    /* an array of file_work */
    progress_counter progress;
    double last_heartbeat;
    int64_t others_done, others_total; /* the other ranks' progress at the last heartbeat */
    bool has_failed;                   /* on some rank */
} caching_job;

/* Collective: returns whether any rank is still busy. Each call restarts the ranks' time-outs. */
static bool heartbeat(caching_job *job, bool is_busy, bool has_failed)
{
    struct {
        int64_t busy, failed, done, total;
    } all = {is_busy, has_failed, job->progress.done, job->progress.total};
    comm_sum(job->world, &all, sizeof all, WAIT);
    job->others_done = all.done - job->progress.done;
    job->others_total = all.total - job->progress.total;
    job->progress.is_cancelled = job->has_failed = all.failed || comm_lost(job->world);
    job->last_heartbeat = machine_seconds();
    return all.busy && !comm_lost(job->world);
}

static void tell_caller(const caching_job *job)
{
    const moiety_run *run = job->run;
    const int64_t done = job->progress.done + job->others_done;
    if (run->on_progress && done > 0 && moiety_comm_rank(job->world) == 0)
        run->on_progress(run->progress_user, done,
                         max_i64(job->progress.total + job->others_total, done));
}

static void on_progress(void *user, int64_t done, int64_t total)
{
    (void)done, (void)total;
    caching_job *job = user;
    tell_caller(job);
    if (machine_seconds() - job->last_heartbeat >= fmin(1, job->run->parallel.timeout / 8))
        heartbeat(job, true, false);
}

/* ---- Groups ---- */

/* Collective. Without stamps the corpus is small, and the first rank does all the work. */
static moiety_status find_group(caching_job *job, const data_split *files, moiety_error *err)
{
    const data_rules *rules = &job->loader->rules;
    if (rules->uses_stamps) folder_make(rules->cache, NULL);
    heartbeat(job, false, false);
    uint64_t key = rules->uses_stamps ? path_version(rules->cache) : 0;
    for (int side = TRAIN_FILES; rules->uses_stamps && side <= VALID_FILES; side++) {
        for (size_t i = 0; i < files->paths[side].count; i++)
            key = checksum_of(&key, sizeof key, path_version(files->paths[side].items[i]));
    }
    void *keys;
    const moiety_status status = comm_gather(job->world, &key, sizeof key, &keys, err);
    for (int rank = 0; !status && rank < moiety_comm_size(job->world); rank++) {
        if (rank == moiety_comm_rank(job->world)) job->member = job->members;
        job->members += ((const uint64_t *)keys)[rank] == key;
    }
    if (!rules->uses_stamps) job->members = 1;
    free(keys);
    return status;
}

/* ---- Listing the work ---- */

static moiety_status survey_file(caching_job *job, file_work work, moiety_error *err)
{
    data_loader *loader = job->loader;
    source_file s;
    const moiety_status status = source_open(&s, loader, work.path, work.split, err);
    work.size = s.file.size;
    work.part_count = status ? 0 : cache_part_count(loader, &s);
    bool is_done = status || work.part_count || (s.holds_ids && !loader->rules.uses_stamps);
    for (int i = 0; is_done && i < work.part_count; i++)
        is_done = cache_is_current(loader, &s, i, work.part_count);
    if (!is_done) {
        work.is_divisible = s.holds_ids || file_is_divisible(&s.file, s.format);
        buffer_add(&job->work, &work, sizeof work);
    }
    source_close(&s);
    return status ? status : buffer_status(&job->work, err);
}

static moiety_status survey(caching_job *job, const data_split *files, moiety_error *err)
{
    const double fraction = job->run->data.valid.fraction;
    for (int side = TRAIN_FILES; side <= VALID_FILES; side++) {
        const text_list *paths = &files->paths[fraction > 0 ? TRAIN_FILES : side];
        for (size_t i = 0; i < paths->count; i++) {
            const file_work work = {.path = paths->items[i],
                                    .side = fraction > 0 ? TRAIN_FILES : side,
                                    .split = {fraction, fraction > 0 && side == VALID_FILES}};
            const moiety_status status = survey_file(job, work, err);
            if (status) return run_prefix_error(job->run, data_key(work.side), status, err);
        }
    }
    return MOIETY_OK;
}

/* ---- Doing this rank's share ---- */

typedef struct {
    const file_work *file;
    int index;
} part_work;

/* Gives each part in turn to the rank that has the fewest bytes so far, and lists this rank's in
 * `mine`. Sets `*busy` to the number of ranks that get any. */
static moiety_status assign_parts(caching_job *job, byte_buffer *mine, int *busy, moiety_error *err)
{
    file_work *files = (file_work *)job->work.bytes;
    const size_t count = job->work.size / sizeof *files;
    double total = 1;
    for (size_t i = 0; i < count; i++) total += (double)files[i].size;
    int64_t *loads = calloc((size_t)job->members, sizeof *loads);
    if (!loads) return FAIL_MEMORY(err);
    for (file_work *f = files; f && f < files + count; f++) {
        const double wanted = ceil((double)f->size / total * PARTS_PER_RANK * job->members);
        if (!f->part_count && f->is_divisible && job->members > 1)
            f->part_count = (int)min_i64((int64_t)wanted, f->size / MIN_PART_BYTES);
        if (!f->part_count) f->part_count = 1;
        for (int index = 0; index < f->part_count; index++) {
            int owner = 0;
            for (int i = 1; i < job->members; i++) owner = loads[i] < loads[owner] ? i : owner;
            *busy += loads[owner] == 0;
            loads[owner] += f->size / f->part_count + 1;
            if (owner == job->member) buffer_add(mine, &(part_work){f, index}, sizeof(part_work));
        }
    }
    if (job->member < job->members) job->progress.total = loads[job->member];
    free(loads);
    return buffer_status(mine, err);
}

static moiety_status make_part(const caching_job *job, part_work part, moiety_error *err)
{
    const file_work *file = part.file;
    source_file s;
    ids_file ids = {0};
    moiety_status status = source_open(&s, job->loader, file->path, file->split, err);
    if (!status) status = cache_open(&ids, job->loader, &s, part.index, file->part_count, err);
    input_close(&ids.file);
    source_close(&s);
    return run_prefix_error(job->run, data_key(file->side), status, err);
}

/* The ranks that have work also use the cores of those that have none. */
static moiety_status make_parts(caching_job *job, const host_info *host, int threads,
                                moiety_error *err)
{
    data_rules *rules = &job->loader->rules;
    byte_buffer mine = {0};
    int busy = 0;
    moiety_status status = assign_parts(job, &mine, &busy, err);
    const int64_t spare = cpu_default_threads(machine_cores()) / clamp_i64(busy, 1, host->ranks);
    rules->threads = job->run->parallel.threads == AUTO ? (int)max_i64(threads, spare) : threads;
    rules->progress = &job->progress;
    const part_work *parts = (const part_work *)mine.bytes;
    for (size_t i = 0; !status && !job->has_failed && i < mine.size / sizeof *parts; i++)
        status = make_part(job, parts[i], err);
    rules->progress = NULL;
    buffer_free(&mine);
    return status == MOIETY_INTERRUPTED ? MOIETY_OK : status; /* Another rank has the cause. */
}

static moiety_status note_tokenizing(const caching_job *job, moiety_error *err)
{
    const data_loader *loader = job->loader;
    int64_t counts[] = {loader->tokenized_parts, loader->tokenized_ids};
    comm_sum(job->world, counts, sizeof counts, WAIT);
    if (job->has_failed || counts[0] == 0) return MOIETY_OK;
    return text_list_add(loader->rules.notes, err, "tokenized %lld ids, which are kept in %s",
                         (long long)counts[1], loader->rules.cache);
}

moiety_status fill_cache(data_loader *loader, const moiety_run *run, const data_split *files,
                         moiety_comm *world, const host_info *host, int threads, moiety_error *err)
{
    const char *cache = loader->rules.cache;
    const bool had_cache = path_exists(cache), had_folder = path_exists(run->output.dir);
    caching_job job = {.loader = loader, .run = run, .world = world};
    job.progress = (progress_counter){on_progress, &job};
    if (host->local_rank == 0) cache_sweep(cache);
    heartbeat(&job, false, false);
    moiety_status status = find_group(&job, files, err);
    if (!status && job.member < job.members) status = survey(&job, files, err);
    heartbeat(&job, false, status);
    if (!job.has_failed) status = make_parts(&job, host, threads, err);
    while (heartbeat(&job, false, status)) tell_caller(&job);
    buffer_free(&job.work);
    const moiety_status note_status = note_tokenizing(&job, status ? NULL : err);
    /* rmdir removes only empty folders. */
    if (job.has_failed && !had_cache) rmdir(cache);
    if (job.has_failed && !had_folder) rmdir(run->output.dir);
    return status ? status : note_status;
}
