/* Prints this machine's fp32 limit in GFLOP/s: every thread runs independent chains of fused
 * multiply-adds on the widest registers, and touches no memory. Built with -march=native. */
#include <omp.h>
#include <stdio.h>

#if defined(__AVX512F__)
enum { REGISTER_BYTES = 64, CHAINS = 20 };
#elif defined(__AVX__)
enum { REGISTER_BYTES = 32, CHAINS = 12 };
#else
enum { REGISTER_BYTES = 16, CHAINS = 20 };
#endif

enum { FLOATS = REGISTER_BYTES / sizeof(float), STEPS = 40 * 1000 * 1000, TRIES = 5 };
typedef float wide __attribute__((vector_size(REGISTER_BYTES)));

/* Volatile, so that the compiler can neither know the inputs nor drop the result. */
static volatile float decay = 0.5F, feed = 1.0F, result;

static void run_chains(void)
{
    const wide factor = (wide){0} + decay, term = (wide){0} + feed;
    wide chain[CHAINS];
    for (int i = 0; i < CHAINS; i++) chain[i] = term * (float)(i + 3);
    for (int step = 0; step < STEPS; step++) {
#pragma GCC unroll 32
        for (int i = 0; i < CHAINS; i++) chain[i] = chain[i] * factor + term;
    }
    wide total = {0};
#pragma GCC unroll 32
    for (int i = 0; i < CHAINS; i++) total += chain[i];
#pragma omp critical
    for (int lane = 0; lane < FLOATS; lane++) result += total[lane];
}

int main(void)
{
    double quickest = 1e9;
    for (int i = 0; i < TRIES; i++) {
        const double start = omp_get_wtime();
#pragma omp parallel
        run_chains();
        const double seconds = omp_get_wtime() - start;
        if (seconds < quickest) quickest = seconds;
    }
    printf("%.1f\n", 2e-9 * FLOATS * CHAINS * STEPS * omp_get_max_threads() / quickest);
    return 0;
}
