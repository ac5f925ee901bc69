firstdiff_benchmark(codecs_bench SOURCES decoding.cpp PRIVATE core benchmark::benchmark_main)
