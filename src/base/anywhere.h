/* For small functions that the host and a GPU's kernels share. */
#pragma once

#ifdef __CUDACC__
#define ANYWHERE static inline __host__ __device__
#define UNROLL_SERIES
#else
#define ANYWHERE static inline
#define UNROLL_SERIES _Pragma("GCC unroll 16")
#endif
