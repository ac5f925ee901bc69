# One object serves every build of the kernels.
add_library(tuned_cases OBJECT tuned_test.cpp)
firstdiff_test_code(tuned_cases)
target_link_libraries(tuned_cases PUBLIC jobs models test_support GTest::gmock)

add_library(emulated_probe OBJECT probe_emulated.cpp)
firstdiff_test_code(emulated_probe)
target_link_libraries(emulated_probe PUBLIC cuda_sim GTest::gtest)

set(emulated tuned_cases emulated_probe mutant_cuda-sim)
firstdiff_test(kernels_test SOURCES ptx_test.cu PRIVATE ${emulated})
firstdiff_emulate(kernels_test)
add_test(NAME Kernels.TheTestsGiveTheirSwitchesToTheEngine COMMAND kernels_test --gtest_filter=*TunedProducts*)
set_tests_properties(Kernels.TheTestsGiveTheirSwitchesToTheEngine PROPERTIES
  ENVIRONMENT FIRSTDIFF_SWITCHES=overlaps=off PASS_REGULAR_EXPRESSION "has no option 'overlaps'")

# It needs a GPU, so scripts/gpu/prove.py runs it, and CTest does not.
if(FIRSTDIFF_CUDA)
  add_executable(kernels_test_cuda ptx_test.cu probe_gpu.cpp)
  target_link_libraries(kernels_test_cuda PRIVATE tuned_cases mutant_cuda GTest::gtest_main)
  set_target_properties(kernels_test_cuda PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
endif()

# These objects come before the engine's library on the linker's line, and so take the place of its own.
include(${PROJECT_SOURCE_DIR}/optimized/kernels.cmake)
set(kernels ${tuned_kernels} ${packed_kernels})
firstdiff_sanitized_test(kernels_asan_test address,undefined SOURCES ${kernels} PRIVATE ${emulated})
firstdiff_sanitized_test(kernels_tsan_test thread SOURCES ${kernels} PRIVATE ${emulated})
