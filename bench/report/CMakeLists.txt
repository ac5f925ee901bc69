firstdiff_benchmark(report_bench SOURCES diff.cpp page.cpp PRIVATE reference report benchmark::benchmark_main)
target_compile_definitions(report_bench PRIVATE FIRSTDIFF_PROGRAM="$<TARGET_FILE:firstdiff>")
