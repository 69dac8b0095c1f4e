/* Tests of cgroup limits, of counting sockets, and of the thread pool. */
#include "base/cgroup.h"
#include "base/file.h"
#include "base/folder.h"
#include "base/integer.h"
#include "base/machine.h"
#include "base/thread_pool.h"
#include "unit.h"

#include <math.h>
#include <omp.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

/* ---- Control groups ---- */

typedef struct {
    const char *name;
    const char *cgroup, *mountinfo;
    const char *files[7][2];
    double cores, memory;
} cgroup_case;

#define V2_MOUNT "30 24 0:26 / v2 rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"

static const cgroup_case cgroup_cases[] = {
    {"version 2, with limits on ancestors",
     "0::/a/b/c\n",
     V2_MOUNT,
     {{"v2/a/cpu.max", "150000 100000\n"},
      {"v2/a/b/cpu.max", "400000 100000\n"},
      {"v2/a/b/c/cpu.max", "max 100000\n"},
      {"v2/a/b/memory.max", "9000\n"},
      {"v2/a/b/memory.stat", "anon_thp 7\nanon 4000\nfile 3000\n"},
      {"v2/a/b/c/memory.max", "6000\n"},
      {"v2/other/cpu.max", "10000 100000\n"}},
     1.5,
     5000},
    {"version 1, with controllers mounted together",
     "5:cpuset:/other\n4:memory:/job/step\n3:cpuacct,cpu:/job/step:0\n0::/\n",
     V2_MOUNT "31 24 0:27 / set rw - cgroup cgroup rw,cpuset\n"
              "32 24 0:28 / cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n"
              "33 24 0:29 / memory rw - cgroup cgroup rw,memory\n",
     {{"cpu,cpuacct/job/cpu.cfs_quota_us", "150000\n"},
      {"cpu,cpuacct/job/cpu.cfs_period_us", "50000\n"},
      {"cpu,cpuacct/job/step:0/cpu.cfs_quota_us", "-1\n"},
      {"cpu,cpuacct/job/step:0/cpu.cfs_period_us", "100000\n"},
      {"memory/job/memory.limit_in_bytes", "8000\n"},
      {"memory/job/memory.stat", "rss 1\ntotal_rss 1000\n"},
      {"memory/job/step/memory.limit_in_bytes", "9223372036854771712\n"}},
     3,
     7000},
    {"a container whose mounts start at its own group",
     "4:memory:/docker/a b\n3:cpu:/docker/a b/inner\n",
     "32 24 0:28 /docker/a\\040b my\\040cpu ro master:1 - cgroup cgroup rw,cpu\n"
     "33 24 0:29 /docker/a\\040b memory ro - cgroup cgroup rw,memory\n",
     {{"my cpu/inner/cpu.cfs_quota_us", "50000\n"},
      {"my cpu/inner/cpu.cfs_period_us", "100000\n"},
      {"memory/memory.limit_in_bytes", "9000\n"},
      {"memory/memory.stat", "hierarchical_memory_limit 3000\ntotal_rss 500\n"}},
     0.5,
     2500},
    {"a namespace of its own",
     "0::/\n",
     V2_MOUNT,
     {{"v2/cpu.max", "200000 100000\n"}, {"v2/memory.max", "max\n"}, {"memory.max", "1\n"}},
     2,
     INFINITY},
    {"a mount of another group",
     "0::/jobs\n",
     "30 24 0:26 /job v2 rw - cgroup2 cgroup2 rw\ntorn - cgroup2\n",
     {{"v2/cpu.max", "100000 100000\n"}, {"v2s/cpu.max", "100000 100000\n"}},
     INFINITY,
     INFINITY},
    {"no control groups", "", "", {{0}}, INFINITY, INFINITY},
};

static void write_text(const char *path, const char *text)
{
    assert_int_equal(folder_make(path_parent(path).text, NULL), MOIETY_OK);
    assert_int_equal(file_write_all(path, text, strlen(text), NULL), MOIETY_OK);
}

TEST(sockets_count_only_with_several_numa_nodes)
{
    char folder[] = "system-XXXXXX", name[64];
    assert_int_equal(chdir(mkdtemp(folder)), 0);
    cpu_set_t allowed;
    assert_int_equal(sched_getaffinity(0, sizeof allowed, &allowed), 0);
    int cores = 0;
    for (size_t core = 0; core < CPU_SETSIZE; core++) {
        if (!CPU_ISSET(core, &allowed)) continue;
        snprintf(name, sizeof name, "cpu/cpu%zu/topology/physical_package_id", core);
        write_text(name, cores++ % 2 ? "3\n" : "0\n");
    }
    const int with_one_node = machine_sockets(".");
    write_text("node/node1/cpulist", "1\n");
    const int with_two_nodes = machine_sockets(".");
    assert_int_equal(chdir(".."), 0);
    assert_int_equal(folder_remove(folder, NULL), MOIETY_OK);
    assert_int_equal(with_one_node, 1);
    assert_int_equal(with_two_nodes, cores > 1 ? 2 : 1);
}

TEST(the_tightest_limit_above_a_process_counts)
{
    for (size_t i = 0; i < COUNT_OF(cgroup_cases); i++) {
        const cgroup_case *c = &cgroup_cases[i];
        char folder[] = "cgroups-XXXXXX";
        assert_int_equal(chdir(mkdtemp(folder)), 0);
        write_text("self/cgroup", c->cgroup);
        write_text("self/mountinfo", c->mountinfo);
        for (size_t f = 0; f < COUNT_OF(c->files) && c->files[f][0]; f++)
            write_text(c->files[f][0], c->files[f][1]);
        const double cores = cgroup_cores("self"), memory = cgroup_free_memory("self");
        assert_int_equal(chdir(".."), 0);
        assert_int_equal(folder_remove(folder, NULL), MOIETY_OK);
        if (cores != c->cores || memory != c->memory)
            fail_msg("%s: %g cores and %g bytes", c->name, cores, memory);
    }
}

/* ---- The pool of threads ---- */

enum { THREADS = 4, ITEMS = 50 };

static void sleep_for(long microseconds)
{
    nanosleep(&(struct timespec){0, 1000 * microseconds}, NULL);
}

typedef struct {
    _Atomic int next;
    int done[ITEMS], callers_runs;
    bool is_slow;
} item_queue;

static void take_items(void *argument, int thread)
{
    item_queue *q = argument;
    if (thread == 0) q->callers_runs++;
    for (int item; (item = q->next++) < ITEMS;) {
        if (q->is_slow) sleep_for(thread ? 2000 : 100);
        q->done[item]++;
    }
}

TEST(every_item_is_done_once_before_the_caller_returns)
{
    thread_pool *pool;
    assert_int_equal(thread_pool_open(&pool, THREADS, NULL), MOIETY_OK);
    for (int round = 0; round < 20000; round++) {
        item_queue q = {.is_slow = round % 1000 == 0};
        thread_pool_run(pool, take_items, &q);
        assert_int_equal(q.callers_runs, 1);
        for (int item = 0; item < ITEMS; item++) assert_int_equal(q.done[item], 1);
    }
    thread_pool_close(pool);
}

typedef struct {
    _Atomic int arrived, in_openmp; /* a bit for each thread */
} barrier;

enum { EVERY_THREAD = (1 << THREADS) - 1 };

static void wait_at_barrier(void *argument, int thread)
{
    barrier *m = argument;
    m->in_openmp |= omp_in_parallel() << thread;
    m->arrived |= 1 << thread;
    for (const double end = machine_seconds() + 30; machine_seconds() < end; sleep_for(100)) {
        if (m->arrived == EVERY_THREAD) break;
    }
}

/* Returns whether every thread joins a task, and exactly the threads in the mask `in_openmp` are
 * OpenMP's. */
static bool all_join(thread_pool *pool, int in_openmp)
{
    barrier m = {0};
    thread_pool_run(pool, wait_at_barrier, &m);
    return m.arrived == EVERY_THREAD && m.in_openmp == in_openmp;
}

/* A thread that spins or yields is never in the kernel's state S. */
static int sleeping_threads(void)
{
    text_list threads = {0};
    assert_int_equal(folder_list("/proc/self/task", &threads, NULL), MOIETY_OK);
    int sleeping = 0;
    for (size_t i = 0; i < threads.count; i++) {
        const file_path folder = path_join("/proc/self/task", threads.items[i]);
        FILE *file = fopen(path_join(folder.text, "stat").text, "re");
        char line[256];
        sleeping += file && fgets(line, sizeof line, file) && strstr(line, ") S ");
        if (file) fclose(file);
    }
    text_list_clear(&threads);
    return sleeping;
}

TEST(idle_threads_sleep_and_wake_for_the_next_task)
{
    thread_pool *pool;
    assert_int_equal(thread_pool_open(&pool, THREADS, NULL), MOIETY_OK);
    assert_true(all_join(pool, 0));
    for (int tries = 0; tries < 30000 && sleeping_threads() < THREADS - 1; tries++) sleep_for(1000);
    assert_int_equal(sleeping_threads(), THREADS - 1);
    assert_true(all_join(pool, 0));
    thread_pool_close(pool);
}

TEST(a_forked_child_can_use_or_close_the_pool)
{
    thread_pool *pool;
    assert_int_equal(thread_pool_open(&pool, THREADS, NULL), MOIETY_OK);
    assert_true(all_join(pool, 0));
    for (int uses = 0; uses < 2; uses++) {
        const pid_t child = fork();
        if (child == 0) {
            alarm(60);
            const bool joined = !uses || all_join(pool, 0);
            thread_pool_close(pool);
            _exit(!joined);
        }
        int status;
        assert_int_equal(waitpid(child, &status, 0), child);
        assert_int_equal(status, 0);
    }
    thread_pool_close(pool);
}

TEST(the_users_wait_policy_gets_openmps_threads)
{
    static const char *const variables[][2] = {{"OMP_WAIT_POLICY", "active"},
                                               {"GOMP_SPINCOUNT", "1000"}};
    for (size_t i = 0; i < COUNT_OF(variables); i++) {
        thread_pool *pool;
        setenv(variables[i][0], variables[i][1], true);
        assert_int_equal(thread_pool_open(&pool, THREADS, NULL), MOIETY_OK);
        unsetenv(variables[i][0]);
        assert_true(all_join(pool, EVERY_THREAD));
        thread_pool_close(pool);
    }
}

TEST(a_pool_can_use_openmps_threads)
{
    thread_pool *pool;
    assert_int_equal(thread_pool_open(&pool, THREADS, NULL), MOIETY_OK);
    thread_pool_use_openmp(pool);
    assert_true(all_join(pool, EVERY_THREAD));
    thread_pool_close(pool);
}

int main(void)
{
    unsetenv("OMP_WAIT_POLICY");
    unsetenv("GOMP_SPINCOUNT");
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_tightest_limit_above_a_process_counts),
        cmocka_unit_test(sockets_count_only_with_several_numa_nodes),
        cmocka_unit_test(every_item_is_done_once_before_the_caller_returns),
        cmocka_unit_test(idle_threads_sleep_and_wake_for_the_next_task),
        cmocka_unit_test(a_forked_child_can_use_or_close_the_pool),
        cmocka_unit_test(the_users_wait_policy_gets_openmps_threads),
        cmocka_unit_test(a_pool_can_use_openmps_threads),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
