/* The microkernel's full tile in AVX2 assembly: 6 rows by 16 columns, summed in the same order as
 * in microkernel.c.
 *
 * Where two hyperthreads share a core, the limit is the instruction rate and not the FMA units. So
 * the loop is unrolled, with constant strides and no indexed addressing. Given that in C, gcc moves
 * the sums from register to register. */
#pragma once

#include "compute/cpu/kernels/microkernel.h"

/* Each row of A, with the two registers of its sums. ymm0 and ymm1 hold a row of B, and ymm2 a
 * broadcast element of A. */
#define EACH_ROW(X) X(0, 4, 5) X(1, 6, 7) X(2, 8, 9) X(3, 10, 11) X(4, 12, 13) X(5, 14, 15)

// clang-format off
#define LOAD_ROW(i, low, high)                                  \
    "vmovups (%[at]), %%ymm" #low "\n"                          \
    "vmovups 32(%[at]), %%ymm" #high "\n"                       \
    "add %[from_stride], %[at]\n"

#define STORE_ROW(i, low, high)                                 \
    "vmovups %%ymm" #low ", (%[at])\n"                          \
    "vmovups %%ymm" #high ", 32(%[at])\n"                       \
    "add %[c_stride], %[at]\n"

/* When the rows of A are interleaved, all are addressed from the first row's pointer. */
#define STEP_ROW(i, low, high)                                  \
    ".if %c[a_step] == 4\n"                                     \
    "vbroadcastss \\k*4(%[a" #i "]), %%ymm2\n"                  \
    ".else\n"                                                   \
    "vbroadcastss \\k*%c[a_step]+4*" #i "(%[a0]), %%ymm2\n"     \
    ".endif\n"                                                  \
    "vfmadd231ps %%ymm0, %%ymm2, %%ymm" #low "\n"               \
    "vfmadd231ps %%ymm1, %%ymm2, %%ymm" #high "\n"

#define MOVE_ROW(i, low, high)                                  \
    ".if (%c[a_step] == 4) || (" #i " == 0)\n"                  \
    "add $\\n*%c[a_step], %[a" #i "]\n"                         \
    ".endif\n"

#define STEPS(count, numbers)                                   \
    ".irp k," numbers "\n"                                      \
    "vmovups \\k*%c[b_step](%[b]), %%ymm0\n"                    \
    "vmovups \\k*%c[b_step]+32(%[b]), %%ymm1\n"                 \
    EACH_ROW(STEP_ROW)                                          \
    ".endr\n"                                                   \
    ".irp n," #count "\n"                                       \
    EACH_ROW(MOVE_ROW)                                          \
    "add $\\n*%c[b_step], %[b]\n"                               \
    "sub $\\n, %[left]\n"                                       \
    ".endr\n"

/* Label 1 prefetches the list's next entry, if any, and sets `at` to the remaining depth at which
 * to prefetch again. Label 2 takes eight steps of k at a time, and label 4 the last steps
 * singly. */
#define WHOLE_TILE                                              \
    EACH_ROW(LOAD_ROW)                                          \
    "jmp 3f\n"                                                  \
    "1: mov $7, %[at]\n"                                        \
    "cmp %[last], %[ahead]\n"                                   \
    "jae 2f\n"                                                  \
    "mov (%[ahead]), %[at]\n"                                   \
    "add $8, %[ahead]\n"                                        \
    ".irp line,0,64,128,192\n"                                  \
    "prefetcht1 \\line(%[at])\n"                                \
    ".endr\n"                                                   \
    "lea -32(%[left]), %[at]\n"                                 \
    "cmp $7, %[at]\n"                                           \
    "jge 2f\n"                                                  \
    "mov $7, %[at]\n"                                           \
    ".p2align 4\n"                                              \
    "2:\n"                                                      \
    STEPS(8, "0,1,2,3,4,5,6,7")                                 \
    "cmp %[at], %[left]\n"                                      \
    "jg 2b\n"                                                   \
    "3: cmp $7, %[left]\n"                                      \
    "jg 1b\n"                                                   \
    "test %[left], %[left]\n"                                   \
    "jz 5f\n"                                                   \
    "4:\n"                                                      \
    STEPS(1, "0")                                               \
    "jnz 4b\n"                                                  \
    "5: mov %[c], %[at]\n"                                      \
    EACH_ROW(STORE_ROW)
// clang-format on

/* Computes all whole panels for TILE_ROWS rows. `a_step` and `b_step` are those of `s`, as
 * constants. Returns how many addresses of the prefetch list are done. */
VEC_INLINE int full_tiles(const microkernel_args *s, int64_t a_step, int64_t b_step)
{
    _Static_assert(TILE_ROWS == 6 && PANEL == 16 && PREFETCH_BYTES == 256,
                   "as the assembly has it");
    static const float zeros[PANEL];
    const char *const *ahead = s->prefetch, *const *last = ahead + s->prefetch_count;
    const int64_t size = sizeof(float), c_stride = s->c_stride * size;
    const int64_t from_stride = s->resume ? c_stride : 0;
    for (int64_t panel = 0; panel < s->cols / PANEL; panel++) {
        float *c = s->c + panel * PANEL;
        const float *at = s->resume ? c : zeros, *b = s->b + panel * s->b_panel;
        const float *a0 = s->a[0], *a1 = s->a[1], *a2 = s->a[2];
        const float *a3 = s->a[3], *a4 = s->a[4], *a5 = s->a[5];
        int64_t left = s->depth;
        __asm__ volatile(WHOLE_TILE
                         : [at] "+&r"(at), [b] "+&r"(b), [left] "+&r"(left), [ahead] "+&r"(ahead),
                           [a0] "+&r"(a0), [a1] "+&r"(a1), [a2] "+&r"(a2), [a3] "+&r"(a3),
                           [a4] "+&r"(a4), [a5] "+&r"(a5)
                         : [c] "rm"(c), [c_stride] "rm"(c_stride), [from_stride] "rm"(from_stride),
                           [last] "rm"(last), [a_step] "i"(a_step * 4), [b_step] "i"(b_step * 4)
                         : "memory", "cc", "xmm0", "xmm1", "xmm2", "xmm4", "xmm5", "xmm6", "xmm7",
                           "xmm8", "xmm9", "xmm10", "xmm11", "xmm12", "xmm13", "xmm14", "xmm15");
    }
    /* The compiler does not know that the upper halves were used, which slows SSE code after it. */
    _mm256_zeroupper();
    return (int)(ahead - s->prefetch);
}
