firstdiff_join_kernels(portable sim_test
  graph_test.cu gemm_test.cu float16_test.cu launch_test.cu memory_test.cu stream_test.cu warp_test.cu)
firstdiff_test(sim_test SOURCES ${portable} order_test.cu)
firstdiff_emulate(sim_test)

# Compiled only: it shows that the stand-in headers take the same source as the toolkit's.
if(CMAKE_CUDA_COMPILER_LOADED)
  add_library(sim_test_nvcc OBJECT ${portable})
  target_link_libraries(sim_test_nvcc PRIVATE GTest::gmock)
  set_target_properties(sim_test_nvcc PROPERTIES CUDA_ARCHITECTURES 80-virtual)
endif()

add_executable(sim_speed EXCLUDE_FROM_ALL speed.cu)
add_dependencies(benchmarks sim_speed)
firstdiff_emulate(sim_speed)
set_target_properties(sim_speed PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)

firstdiff_sanitized_test(sim_asan_test address,undefined SOURCES asan_test.cu)
firstdiff_sanitized_test(sim_tsan_test thread SOURCES tsan_test.cu)
