#pragma once

// In a portable build, compiles a function for AVX2 as well, and lets the loader choose. It must not throw:
// GCC 12 takes such functions for noexcept.
#if defined(FIRSTDIFF_PORTABLE) && !defined(__clang__)
#define FIRSTDIFF_ALSO_AVX2 __attribute__((target_clones("avx2", "default"), flatten))
#else
#define FIRSTDIFF_ALSO_AVX2
#endif
