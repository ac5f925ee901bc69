#pragma once

// In a portable build, compiles a function for AVX2 as well, and lets the loader choose. It must not throw:
// GCC 12 takes such functions for noexcept.
#if defined(FIRSTDIFF_PORTABLE) && !defined(__clang__)
#define FIRSTDIFF_ALSO_AVX2 __attribute__((target_clones("avx2", "default"), flatten))
#else
#define FIRSTDIFF_ALSO_AVX2
#endif

// The same, and in any x86-64 build for AVX-512 too. Products and sums may then be fused, so it is not for
// results that must be the same on every CPU.
#if defined(__clang__) || !defined(__x86_64__)
#define FIRSTDIFF_ALSO_AVX512
#elif defined(FIRSTDIFF_PORTABLE)
#define FIRSTDIFF_ALSO_AVX512 __attribute__((target_clones("avx512f", "arch=x86-64-v3", "default"), flatten))
#else
#define FIRSTDIFF_ALSO_AVX512 __attribute__((target_clones("avx512f", "default"), flatten))
#endif
