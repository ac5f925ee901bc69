// A build for its own machine may be copied to an older one. This runs before any code that uses AVX2.
#include <stdio.h>
#include <stdlib.h>

__attribute__((constructor(101))) static void require_avx2(void) {
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return;
  fputs("firstdiff: this build needs a CPU with AVX2; build it here, or with -DFIRSTDIFF_AVX2=OFF\n", stderr);
  _Exit(2);
}
