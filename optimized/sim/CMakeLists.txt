firstdiff_library(cuda_sim
  SOURCES
    blas/cublas.cpp blas/gemm.cpp device/exponential.cpp
    runtime/allocations.cpp runtime/copies.cpp runtime/device.cpp runtime/errors.cpp runtime/events.cpp
    runtime/guarded_buffer.cpp runtime/kernels.cpp runtime/launch_log.cpp runtime/management.cpp runtime/streams.cpp
    simt/block.cpp simt/collectives.cpp simt/fiber.cpp simt/grid.cpp simt/order.cpp simt/tensor_core.cpp simt/trap.cpp
  PUBLIC Boost::context
  PRIVATE fmt::fmt platform)
target_include_directories(cuda_sim PUBLIC include)
target_compile_definitions(cuda_sim PUBLIC FIRSTDIFF_EMULATED)
# Kernels pun types freely and use `#pragma unroll`. Device maths sets no errno. Every switch calls
# into Boost.Context.
# Every fiber touches the scheduler's state, so TSan must see the kernels' accesses only.
target_compile_options(cuda_sim
  PUBLIC -fno-strict-aliasing -fno-math-errno -fno-plt -Wno-unknown-pragmas
  PRIVATE -fno-sanitize=thread)

# Apple's linker wants to be told that the sanitizers' hooks may stay undefined.
if(APPLE)
  file(STRINGS sanitizers.h hooks REGEX "gnu::weak")
  string(REGEX MATCHALL "__[a-z_]+" hooks "${hooks}")
  list(TRANSFORM hooks PREPEND "LINKER:-U,_")
  target_link_options(cuda_sim INTERFACE ${hooks})
endif()

# Only a call of fmaf is fused, so that a build with AVX2 gives the same bits as a portable one.
target_compile_options(cuda_sim PRIVATE -ffp-contract=off)

# Compiles the .cu sources that `target` has so far as C++, against the emulator.
# A language belongs to a path, not to a target. So the target gets a symbolic link to each file, which leaves
# the file's own path to nvcc, and which clang-tidy follows when it looks for the compile command.
function(firstdiff_emulate target)
  get_target_property(sources ${target} SOURCES)
  get_target_property(base ${target} SOURCE_DIR)
  set(replaced)
  foreach(source IN LISTS sources)
    if(source MATCHES "\\.cu$")
      cmake_path(ABSOLUTE_PATH source BASE_DIRECTORY ${base} NORMALIZE OUTPUT_VARIABLE original)
      cmake_path(GET original PARENT_PATH original_dir)
      string(REPLACE ${PROJECT_BINARY_DIR}/ "" relative ${original})
      string(REPLACE ${PROJECT_SOURCE_DIR}/ "" relative ${relative})
      set(source ${PROJECT_BINARY_DIR}/emulated/${relative})
      cmake_path(GET source PARENT_PATH link_dir)
      file(MAKE_DIRECTORY ${link_dir})
      file(CREATE_LINK ${original} ${source} SYMBOLIC)
      set_source_files_properties(${source} TARGET_DIRECTORY ${target} PROPERTIES
        LANGUAGE CXX COMPILE_OPTIONS "-iquote${original_dir};-ffp-contract=off")
    endif()
    list(APPEND replaced ${source})
  endforeach()
  set_target_properties(${target} PROPERTIES SOURCES "${replaced}")
  target_link_libraries(${target} PUBLIC cuda_sim)
endfunction()

# A test whose own sources are emulated and built with `sanitizers`, if programs built so run on this machine.
include(CheckCXXSourceRuns)
function(firstdiff_sanitized_test name sanitizers)
  string(MAKE_C_IDENTIFIER FIRSTDIFF_HOST_RUNS_${sanitizers} runs)
  set(CMAKE_REQUIRED_FLAGS -fsanitize=${sanitizers})
  check_cxx_source_runs("int main() {}" ${runs})
  if(NOT ${runs})
    message(STATUS "${name} is left out: -fsanitize=${sanitizers} does not run here")
    return()
  endif()
  firstdiff_test(${name} ${ARGN})
  firstdiff_emulate(${name})
  set_target_properties(${name} PROPERTIES DISABLE_PRECOMPILE_HEADERS ON)
  target_compile_options(${name} PRIVATE -fsanitize=${sanitizers} -fno-sanitize-recover=all -O1)
  target_link_options(${name} PRIVATE -fsanitize=${sanitizers})
endfunction()
