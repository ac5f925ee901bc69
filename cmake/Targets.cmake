# Compiler settings, and one function for each kind of target.

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

# The program finds its worker, its guard and plugins in ../lib/firstdiff.
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(FIRSTDIFF_PLUGIN_DIR ${PROJECT_BINARY_DIR}/lib/firstdiff)

find_program(CCACHE ccache)
if(CCACHE)
  # Without the first setting, ccache stores nothing that uses a precompiled header. With the second, one build
  # folder serves another, such as the wheel's.
  set(CMAKE_CXX_COMPILER_LAUNCHER
    env CCACHE_SLOPPINESS=pch_defines,time_macros CCACHE_BASEDIR=${PROJECT_SOURCE_DIR} ${CCACHE})
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${CCACHE})
endif()

set(cxx_flags -Wall -Wextra -Wno-missing-field-initializers)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 32)
if(CMAKE_UNITY_BUILD AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  # GCC takes every source of a unit for a header.
  list(APPEND cxx_flags -Wno-subobject-linkage)
endif()
if(CMAKE_CXX_COMPILER_ID MATCHES "Clang")
  # `#pragma omp simd` gives leave to vectorise, and clang warns wherever it then does not.
  list(APPEND cxx_flags -Wno-pass-failed)
endif()
if(FIRSTDIFF_WERROR)
  list(APPEND cxx_flags -Werror)
endif()
if(FIRSTDIFF_AVX2 AND NOT CMAKE_CROSSCOMPILING)
  include(CheckCSourceRuns)
  check_c_source_runs(
    "int main(void) { return !(__builtin_cpu_supports(\"avx2\") && __builtin_cpu_supports(\"fma\")); }"
    FIRSTDIFF_HOST_HAS_AVX2)
endif()
if(FIRSTDIFF_AVX2 AND FIRSTDIFF_HOST_HAS_AVX2)
  set(FIRSTDIFF_NEEDS_AVX2 ON)
  list(APPEND cxx_flags -mavx2 -mfma)
elseif(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  # It runs on any x86-64, and picks AVX2 versions of its hot loops where the CPU has them: see core/simd.h.
  set(FIRSTDIFF_PORTABLE ON)
  list(APPEND cxx_flags -DFIRSTDIFF_PORTABLE -Wno-psabi)
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${cxx_flags}>")
include_directories(${PROJECT_SOURCE_DIR})

function(firstdiff_library name)
  cmake_parse_arguments(arg "" "" "SOURCES;PUBLIC;PRIVATE" ${ARGN})
  add_library(${name} STATIC ${arg_SOURCES})
  target_link_libraries(${name} PUBLIC ${arg_PUBLIC} PRIVATE ${arg_PRIVATE})
endfunction()

# For targets with no loop over a tensor's values. They compile in two thirds of the time.
function(firstdiff_optimise_lightly)
  foreach(target IN LISTS ARGN)
    target_compile_options(${target} PRIVATE $<$<CONFIG:Release>:-O1>)
  endforeach()
endfunction()

# Sets `result` to one .cu file that includes the given ones, since CMake before 3.31 joins no CUDA sources.
# A `name` stands for the same sources wherever it is used.
function(firstdiff_join_kernels result name)
  if(NOT CMAKE_UNITY_BUILD)
    set(${result} ${ARGN} PARENT_SCOPE)
    return()
  endif()
  set(includes "")
  foreach(source IN LISTS ARGN)
    cmake_path(ABSOLUTE_PATH source NORMALIZE)
    cmake_path(RELATIVE_PATH source BASE_DIRECTORY ${PROJECT_SOURCE_DIR})
    string(APPEND includes "#include \"${source}\"\n")
  endforeach()
  file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/joined/${name}.cu CONTENT "${includes}")
  set(${result} ${PROJECT_BINARY_DIR}/joined/${name}.cu PARENT_SCOPE)
endfunction()

# An engine behind the C ABI: target `plugin_<name>`, file lib/firstdiff/<name>.so.
function(firstdiff_plugin name)
  cmake_parse_arguments(arg "" "" "SOURCES;PRIVATE" ${ARGN})
  add_library(plugin_${name} MODULE ${arg_SOURCES})
  target_link_libraries(plugin_${name} PRIVATE ${arg_PRIVATE})
  add_dependencies(product plugin_${name})
  target_link_options(plugin_${name} PRIVATE $<$<PLATFORM_ID:Linux>:LINKER:--no-undefined>) # as on macOS
  set_target_properties(plugin_${name} PROPERTIES
    PREFIX "" OUTPUT_NAME ${name} LIBRARY_OUTPUT_DIRECTORY ${FIRSTDIFF_PLUGIN_DIR})
endfunction()

# Compiles `target` with the settings and the precompiled header of the tests: see tests/CMakeLists.txt.
# Tests spend their time in the libraries, and optimising their own code would triple the time to compile it.
function(firstdiff_test_code target)
  target_compile_options(${target} PRIVATE -O0)
  target_link_libraries(${target} PRIVATE test_settings)
  target_precompile_headers(${target} REUSE_FROM test_headers)
endfunction()

function(firstdiff_test name)
  cmake_parse_arguments(arg "" "" "SOURCES;PRIVATE" ${ARGN})
  add_executable(${name} ${arg_SOURCES})
  target_link_libraries(${name} PRIVATE ${arg_PRIVATE} test_support GTest::gtest_main)
  firstdiff_test_code(${name})
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES PROPERTIES TIMEOUT 900)
endfunction()

# Every folder below this one that has a CMakeLists.txt, so that a new suite cannot be left out.
function(add_each_subdirectory)
  file(GLOB lists CONFIGURE_DEPENDS */CMakeLists.txt)
  foreach(list IN LISTS lists)
    cmake_path(GET list PARENT_PATH folder)
    add_subdirectory(${folder})
  endforeach()
endfunction()

# build/bench/<name>, which `./dev bench` runs. The target `benchmarks` builds them all, and `all` builds none.
add_custom_target(benchmarks)
function(firstdiff_benchmark name)
  cmake_parse_arguments(arg "" "" "SOURCES;PRIVATE" ${ARGN})
  add_executable(${name} EXCLUDE_FROM_ALL ${arg_SOURCES})
  add_dependencies(benchmarks ${name})
  firstdiff_optimise_lightly(${name})
  target_link_libraries(${name} PRIVATE ${arg_PRIVATE} benchmark::benchmark)
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bench)
  add_dependencies(${name} product)
endfunction()
