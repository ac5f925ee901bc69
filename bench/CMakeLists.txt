find_package(benchmark REQUIRED)

add_executable(harness_bench harness_bench.cpp)
target_link_libraries(harness_bench PRIVATE jobs models benchmark::benchmark_main)
set_target_properties(harness_bench PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bench)
add_dependencies(harness_bench product)
