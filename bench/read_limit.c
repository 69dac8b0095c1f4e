/* Prints this machine's memory bandwidth in GB/s: all threads read 1 GiB of huge pages, in the
 * widest registers, as one stream each or as several, whichever is faster. Built with
 * -march=native.
 */
#include <omp.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

enum { BYTES = 1 << 30, LINE = 64, LINES = BYTES / LINE, MAX_STREAMS = 8, TRIES = 5 };
typedef uint64_t line __attribute__((vector_size(LINE)));

/* Volatile, so that the compiler cannot drop the result. */
static volatile uint64_t result;

static void read_own_part(const line *all, int64_t streams)
{
    const int64_t length = LINES / omp_get_num_threads() / streams;
    const line *mine = all + omp_get_thread_num() * length * streams;
    line total = {0};
    for (int64_t i = 0; i < length; i++) {
        for (int64_t stream = 0; stream < streams; stream++) total ^= mine[stream * length + i];
    }
#pragma omp critical
    for (size_t lane = 0; lane < LINE / sizeof(uint64_t); lane++) result += total[lane];
}

int main(void)
{
    line *all = mmap(NULL, BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (all == MAP_FAILED) return 1;
    madvise(all, BYTES, MADV_HUGEPAGE);
    memset(all, 1, BYTES);
    double quickest = 1e9;
    for (int64_t streams = 1; streams <= MAX_STREAMS; streams *= 2) {
        for (int i = 0; i < TRIES; i++) {
            const double start = omp_get_wtime();
#pragma omp parallel
            read_own_part(all, streams);
            const double seconds = omp_get_wtime() - start;
            if (seconds < quickest) quickest = seconds;
        }
    }
    printf("%.1f\n", 1e-9 * BYTES / quickest);
    return 0;
}
