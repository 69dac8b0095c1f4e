/* The CPU as a device: its memory, and the choice of an instruction set. */
#include "base/integer.h"
#include "base/machine.h"
#include "compute/cpu/parallel_for.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

/* The folder kernels/ is compiled once for each of these tables. */
extern const operations cpu_operations_avx512, cpu_operations_avx2, cpu_operations_neon,
    cpu_operations_portable;

typedef struct {
    const char *name;
    const operations *ops;
} instruction_set;

#if defined(__x86_64__)
/* Older compilers' __builtin_cpu_supports does not know F16C. */
static bool has_f16c(void)
{
    unsigned eax, ebx, ecx, edx;
    return __get_cpuid(1, &eax, &ebx, &ecx, &edx) && ecx & bit_F16C;
}
#endif

/* Returns number `index` of the instruction sets that this machine runs, fastest first. Past the
 * last it returns a zeroed struct. */
static instruction_set usable_set(size_t index)
{
    instruction_set sets[3];
    size_t count = 0;
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq"))
        sets[count++] = (instruction_set){"avx512", &cpu_operations_avx512};
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && has_f16c())
        sets[count++] = (instruction_set){"avx2", &cpu_operations_avx2};
#elif defined(__aarch64__)
    sets[count++] = (instruction_set){"neon", &cpu_operations_neon};
#endif
    sets[count++] = (instruction_set){"portable", &cpu_operations_portable};
    return index < count ? sets[index] : (instruction_set){0};
}

const char *moiety_instruction_set(size_t index)
{
    return usable_set(index).name;
}

static moiety_status choose_set(const char *name, const operations **ops, moiety_error *err)
{
    if (!name) name = getenv("MOIETY_ISA");
    instruction_set set;
    for (size_t i = 0; (set = usable_set(i)).name; i++) {
        *ops = set.ops;
        if (!name || !*name || strcmp(name, set.name) == 0) return MOIETY_OK;
    }
    error_set(err, "MOIETY_ISA is '%s', which this machine does not run; unset it or use", name);
    for (size_t i = 0; usable_set(i).name; i++)
        error_append(err, "%s %s", i ? "," : "", usable_set(i).name);
    return MOIETY_BAD_INPUT;
}

int cpu_default_threads(int cores)
{
    const char *asked = getenv("OMP_NUM_THREADS");
    const long threads = asked ? strtol(asked, NULL, 10) : 0;
    return (int)min_i64(threads > 0 ? threads : cores, MAX_THREADS);
}

/* Pages cost nothing until they are touched, and huge pages spare the GEMMs most TLB misses. */
static void *allocate(device *dev, size_t bytes)
{
    (void)dev;
    void *memory = mmap(NULL, bytes ? bytes : 1, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED) return NULL;
    madvise(memory, bytes, MADV_HUGEPAGE);
    return memory;
}

static void release(device *dev, void *memory, size_t bytes)
{
    (void)dev;
    if (memory) munmap(memory, bytes ? bytes : 1);
}

enum { PAGE_BYTES = 4096, HUGE_PAGE_BYTES = 2 << 20 };

static void touch_pages(const void *memory, int64_t begin, int64_t end, void *scratch)
{
    (void)scratch;
    for (int64_t at = begin; at < end; at += PAGE_BYTES) ((volatile char *)memory)[at] = 0;
}

static void populate(device *dev, void *memory, size_t bytes)
{
    parallel_for(dev, touch_pages, memory, (int64_t)bytes, (int64_t)2 * HUGE_PAGE_BYTES);
}

static double available(device *dev)
{
    (void)dev;
    return machine_free_memory();
}

static void copy_bytes(device *dev, void *to, const void *from, size_t bytes)
{
    (void)dev;
    if (bytes) memcpy(to, from, bytes);
}

static void synchronize(device *dev)
{
    (void)dev;
}

static void clear(device *dev, void *memory, size_t bytes)
{
    (void)dev;
    if (bytes) memset(memory, 0, bytes);
}

static void copy(device *dev, tensor to, tensor from)
{
    for (int64_t row = 0; row < to.rows; row++) {
        const void *source = tensor_element(from, row, 0);
        if (to.type == from.type)
            copy_bytes(dev, tensor_element(to, row, 0), source, dtype_bytes(to.type, to.cols));
        else
            dtype_widen(tensor_row(to, row), from.type, source, to.cols);
    }
}

static void swap(device *dev, float *a, float *b, int64_t count)
{
    (void)dev;
    for (int64_t i = 0; i < count; i++) {
        const float first = a[i];
        a[i] = b[i];
        b[i] = first;
    }
}

static const memory_operations cpu_memory = {.allocate = allocate,
                                             .release = release,
                                             .populate = populate,
                                             .available = available,
                                             .upload = copy_bytes,
                                             .download = copy_bytes,
                                             .download_async = copy_bytes,
                                             .synchronize = synchronize,
                                             .clear = clear,
                                             .copy = copy,
                                             .swap = swap};

static void cpu_close(device *dev)
{
    thread_pool_close(as_cpu(dev)->pool);
    release(dev, as_cpu(dev)->scratch, (size_t)as_cpu(dev)->threads * SCRATCH_BYTES);
    free(dev);
}

static int64_t l2_cache_bytes(void)
{
    long bytes = 0;
#ifdef _SC_LEVEL2_CACHE_SIZE
    bytes = sysconf(_SC_LEVEL2_CACHE_SIZE);
#endif
    return bytes > 0 ? bytes : 512 << 10;
}

moiety_status cpu_open(device **out, int threads, const char *isa, moiety_error *err)
{
    *out = NULL;
    if (threads < 0 || threads > MAX_THREADS)
        return REFUSE(err, "%d threads were asked for; use 1 to %d", threads, MAX_THREADS);
    const operations *ops = NULL;
    const moiety_status status = choose_set(isa, &ops, err);
    if (status) return status;

    cpu_device *cpu = malloc(sizeof *cpu);
    if (!cpu) return FAIL_MEMORY(err);
    *cpu = (cpu_device){.base = {ops, &cpu_memory, cpu_close},
                        .threads = threads ? threads : cpu_default_threads(machine_cores()),
                        .cache_bytes = l2_cache_bytes()};
    cpu->scratch = allocate(&cpu->base, (size_t)cpu->threads * SCRATCH_BYTES);
    if (!cpu->scratch || thread_pool_open(&cpu->pool, cpu->threads, err)) {
        cpu_close(&cpu->base);
        return FAIL_MEMORY(err);
    }
    *out = &cpu->base;
    return MOIETY_OK;
}

void cpu_use_openmp(device *dev)
{
    thread_pool_use_openmp(as_cpu(dev)->pool);
}
