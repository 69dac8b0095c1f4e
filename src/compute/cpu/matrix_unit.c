/* Choosing the CPU's bf16 matrix unit, and checking it before it is used. */
#include "compute/cpu/matrix_unit.h"

#include "compute/cpu/parallel_for.h"

#include <stdlib.h>

static const matrix_unit no_unit = {NO_MATRIX_UNIT, .strip_rows = (int64_t)3 * TILE_SIDE};

#ifdef HAS_MATRIX_UNITS
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { ARCH_GET_XCOMP_SUPP = 0x1021, ARCH_REQ_XCOMP_PERM = 0x1023, XFEATURE_XTILEDATA = 18 };

static bool has_amx(void)
{
    enum { AMX_BF16_AND_TILE = 1 << 22 | 1 << 24 };
    unsigned eax, ebx, ecx, edx;
    uint64_t kernel_features = 0;
    return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) &&
           (edx & AMX_BF16_AND_TILE) == AMX_BF16_AND_TILE &&
           syscall(SYS_arch_prctl, ARCH_GET_XCOMP_SUPP, &kernel_features) == 0 &&
           kernel_features >> XFEATURE_XTILEDATA & 1;
}

/* Linux gives AMX only to a process that asks, because the tiles enlarge its signal frames. */
static bool is_permitted(const matrix_unit *unit)
{
    return unit != &amx_unit ||
           syscall(SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) == 0;
}
#else
static bool is_permitted(const matrix_unit *unit)
{
    (void)unit;
    return true;
}
#endif

/* Returns number `index` of this machine's units, fastest first, or NULL past the last. On Intel's
 * processors, AVX512-BF16 is slower than widening to fp32. */
static const matrix_unit *usable_unit(size_t index)
{
    const matrix_unit *units[3];
    size_t count = 0;
#ifdef HAS_MATRIX_UNITS
    const bool has_avx512 = __builtin_cpu_supports("avx512bf16"),
               is_intel = __builtin_cpu_is("intel");
    if (has_amx()) units[count++] = &amx_unit;
    if (has_avx512 && !is_intel) units[count++] = &avx512_bf16_unit;
    units[count++] = &no_unit;
    if (has_avx512 && is_intel) units[count++] = &avx512_bf16_unit;
#else
    units[count++] = &no_unit;
#endif
    return index < count ? units[index] : NULL;
}

const char *cpu_matrix_unit_at(size_t index)
{
    return usable_unit(index) ? usable_unit(index)->name : NULL;
}

const char *cpu_matrix_unit(const device *dev)
{
    return as_cpu(dev)->unit ? as_cpu(dev)->unit->name : NULL;
}

/* Multiplies small integers, whose sums are exact in any order, on the unit and in fp32. The sizes
 * have whole and partial tiles in each dimension. */
static bool agrees_with_fp32(device *dev)
{
    enum { ROWS = 35, OUTPUTS = 70, INPUTS = 45 };
    float inputs[(ROWS + OUTPUTS) * INPUTS], results[2][ROWS * OUTPUTS];
    for (size_t i = 0; i < COUNT_OF(inputs); i++) inputs[i] = (float)(i * i % 251) - 125;
    const tensor both = tensor_at(inputs, ROWS + OUTPUTS, INPUTS);
    const weight w = {tensor_rows(both, ROWS, OUTPUTS)};
    for (int fp32 = 0; fp32 < 2; fp32++)
        dev->ops->linear(dev, tensor_at(results[fp32], ROWS, OUTPUTS),
                         all_rows(tensor_rows(both, 0, ROWS)),
                         (matrices){&w, 1, 1, .stays_fp32 = fp32}, NO_TENSOR);
    bool agrees = true;
    for (size_t i = 0; i < COUNT_OF(*results); i++) agrees &= results[0][i] == results[1][i];
    return agrees;
}

moiety_status cpu_use_matrix_unit(device *dev, const matrix_unit *unit, moiety_error *err)
{
    cpu_device *cpu = (cpu_device *)dev;
    const matrix_unit *before = cpu->unit;
    cpu->unit = unit;
    if (agrees_with_fp32(dev)) return MOIETY_OK;
    cpu->unit = before;
    return REFUSE(err,
                  "this processor's %s instructions gave a wrong result in a test GEMM; set "
                  "MOIETY_MATRIX_UNIT=none to compute in bf16 without them",
                  unit->name);
}

moiety_status cpu_use_bf16(device *dev, const char *name, moiety_error *err)
{
    if (!name) name = getenv("MOIETY_MATRIX_UNIT");
    const matrix_unit *unit;
    for (size_t i = 0; (unit = usable_unit(i)); i++) {
        if (name && *name && strcmp(name, unit->name) != 0) continue;
        if (is_permitted(unit)) return cpu_use_matrix_unit(dev, unit, err);
        return REFUSE(err,
                      "the kernel does not permit this process to use AMX; set "
                      "MOIETY_MATRIX_UNIT=%s to compute in bf16 without it",
                      usable_unit(i + 1)->name);
    }
    error_set(err, "MOIETY_MATRIX_UNIT is '%s', which this machine does not have; unset it or use",
              name);
    for (size_t i = 0; usable_unit(i); i++)
        error_append(err, "%s %s", i ? "," : "", usable_unit(i)->name);
    return MOIETY_BAD_INPUT;
}

void cpu_use_fp32(device *dev)
{
    ((cpu_device *)dev)->unit = NULL;
}
