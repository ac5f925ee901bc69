firstdiff_benchmark(harness_bench SOURCES rates.cpp PRIVATE jobs models benchmark::benchmark_main)
