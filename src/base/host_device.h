/* Macros for small functions that are compiled for both the host and the GPU. */
#pragma once

#ifdef __CUDACC__
#define HOST_DEVICE static inline __host__ __device__
#define UNROLL_SERIES
#else
#define HOST_DEVICE static inline
#define UNROLL_SERIES _Pragma("GCC unroll 16")
#endif
