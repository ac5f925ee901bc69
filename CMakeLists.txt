cmake_minimum_required(VERSION 3.22)
project(firstdiff VERSION 0.2.0 LANGUAGES NONE)

option(FIRSTDIFF_CUDA "Build the cuda engine with nvcc (cuda-sim needs no toolkit)" OFF)
option(FIRSTDIFF_PYTHON "Build the Python package's extension module" OFF)
option(FIRSTDIFF_LICENCES "Put the libraries' licences into the wheel, which then can be handed on" OFF)
option(FIRSTDIFF_TESTS "Build the tests" ON)
option(FIRSTDIFF_BENCHMARKS "With the tests, have targets for the benchmarks" ON)
option(FIRSTDIFF_WERROR "Treat warnings as errors" OFF)
option(FIRSTDIFF_AVX2 "Use AVX2 throughout if the building machine has it; OFF makes a build for any machine" ON)
option(CMAKE_UNITY_BUILD "Compile each target's sources together, which is several times as fast" ON)

include(cmake/Dependencies.cmake)
include(cmake/Targets.cmake)
if(FIRSTDIFF_CUDA)
  include(cmake/Cuda.cmake)
endif()

if(FIRSTDIFF_TESTS)
  enable_testing()
  find_package(GTest REQUIRED)
  include(GoogleTest)
endif()

# The program, its worker and every plugin. Each adds itself.
add_custom_target(product)

foreach(part core reference optimized fixtures harness)
  add_subdirectory(${part})
endforeach()
add_dependencies(product firstdiff)
firstdiff_optimise_lightly(cli firstdiff jobs mutant_host report runner scenario)
if(FIRSTDIFF_NEEDS_AVX2)
  target_sources(firstdiff PRIVATE core/require_avx2.c)
endif()

include(cmake/Install.cmake)

if(FIRSTDIFF_PYTHON)
  add_subdirectory(python)
endif()

if(FIRSTDIFF_TESTS)
  add_subdirectory(tests)
  if(FIRSTDIFF_BENCHMARKS)
    add_subdirectory(bench)
  endif()
endif()
