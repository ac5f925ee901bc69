firstdiff_benchmark(report_bench SOURCES ../harness/measured_process.cpp diff.cpp page.cpp
  PRIVATE reference report benchmark::benchmark_main)
target_compile_definitions(report_bench PRIVATE FIRSTDIFF_PROGRAM="$<TARGET_FILE:firstdiff>")
