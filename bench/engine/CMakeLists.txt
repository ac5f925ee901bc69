# None of these includes a CUDA header, so every build of the engine shares them.
add_library(engine_subject OBJECT subject.cpp work.cpp)
target_link_libraries(engine_subject PUBLIC models fmt::fmt)
add_library(engine_rates OBJECT rates.cpp)
target_link_libraries(engine_rates PRIVATE engine_subject benchmark::benchmark)
target_compile_options(engine_subject PRIVATE -O1)
target_compile_options(engine_rates PRIVATE -O0)

if(FIRSTDIFF_CUDA)
  firstdiff_benchmark(engine_bench SOURCES timer.cu PRIVATE engine_rates engine_subject engine_cuda)
endif()

# These two time nothing, so they lie among the tests. The first rehearses the benchmark.
add_executable(engine_bench_sim timer.cu)
target_link_libraries(engine_bench_sim PRIVATE engine_rates engine_subject engine_cuda-sim benchmark::benchmark)
firstdiff_emulate(engine_bench_sim)
add_executable(engine_plans plans.cpp)
target_compile_options(engine_plans PRIVATE -O0)
target_link_libraries(engine_plans PRIVATE engine_subject engine_cuda-sim)
set_target_properties(engine_bench_sim engine_plans PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)

add_test(NAME Plans.RealShapesTakeTunedKernelsAndFewLaunches COMMAND engine_plans)
add_test(NAME Plans.AnEmulatedBenchmarkGivesNoSpeed COMMAND engine_bench_sim --benchmark_filter=model/)
set_tests_properties(Plans.AnEmulatedBenchmarkGivesNoSpeed PROPERTIES
  PASS_REGULAR_EXPRESSION "decode.* GB/s=-?nan" FAIL_REGULAR_EXPRESSION "s=[0-9]")
# The first model is absent, and the benchmark has no count of the work of the second one's scan.
add_test(NAME Plans.AnErrorLosesOneRowOfTheBenchmark
  COMMAND engine_bench_sim "--benchmark_filter=absent|decode/layers.0" absent tiny:jamba)
set_tests_properties(Plans.AnErrorLosesOneRowOfTheBenchmark PROPERTIES
  PASS_REGULAR_EXPRESSION "model/absent/[^\n]*ERROR.*0.scan/[^\n]*ERROR.*0.mixer_out/[^\n]*GB/s=")
add_test(NAME Plans.TheBenchmarkHeedsTheSwitches COMMAND engine_plans)
set_tests_properties(Plans.TheBenchmarkHeedsTheSwitches PROPERTIES
  ENVIRONMENT "FIRSTDIFF_SWITCHES=graphs=off tuned=off" PASS_REGULAR_EXPRESSION "takes the general kernel")

# All that scripts/gpu needs.
if(FIRSTDIFF_CUDA)
  add_custom_target(gpu_bundle)
  add_dependencies(gpu_bundle product engine_bench engine_bench_sim engine_plans kernels_test kernels_test_cuda)
endif()
