/* Distributions compile libhdf5.a for executables, where stdout and stderr lie at a fixed distance from the
 * code. A shared object can offer that only for variables of its own, so the linker's --wrap sends every use
 * to these copies. */
#include <stdio.h>

extern FILE *__real_stdout, *__real_stderr;
__attribute__((visibility("hidden"))) FILE *__wrap_stdout, *__wrap_stderr;

__attribute__((constructor(101))) static void copy_streams(void) {
  __wrap_stdout = __real_stdout;
  __wrap_stderr = __real_stderr;
}
