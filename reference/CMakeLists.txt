file(GLOB operations CONFIGURE_DEPENDS ops/*.cpp)
firstdiff_library(reference
  SOURCES builtin.cpp engine.cpp formulas.cpp pass.cpp ${operations}
    linalg/matrix.cpp linalg/parallel.cpp linalg/weights.cpp
  PUBLIC core Eigen3::Eigen)
# `#pragma omp simd` lets a loop sum in vectors. It needs no runtime library.
target_compile_options(reference PUBLIC -fopenmp-simd)
# Threads share out weight tiles and noisy lanes; Eigen's own would make results depend on their number.
target_compile_definitions(reference PUBLIC EIGEN_DONT_PARALLELIZE)

# Eigen's index is then int64_t everywhere. On macOS that is another type than its default, ptrdiff_t.
target_compile_definitions(reference PUBLIC EIGEN_DEFAULT_DENSE_INDEX_TYPE=int64_t)

# The products and exp, once for each instruction set.
function(add_gemm name)
  add_library(gemm_${name} OBJECT linalg/gemm.cpp)
  target_compile_definitions(gemm_${name} PRIVATE FIRSTDIFF_GEMM=k${name}Gemm)
  target_compile_options(gemm_${name} PRIVATE -O2 -ffp-contract=fast ${ARGN})
  target_sources(reference PRIVATE $<TARGET_OBJECTS:gemm_${name}>)
endfunction()

add_gemm(BuiltIn)
if(FIRSTDIFF_PORTABLE)
  add_gemm(Avx2 -mavx2 -mfma)
endif()
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_gemm(Avx512 -mavx512f -mfma)
endif()

# Only the Python package can fill in its graphs.
firstdiff_library(traced SOURCES traced/block.cpp traced/graph.cpp traced/operations.cpp traced/traced.cpp PUBLIC reference
  PRIVATE fmt::fmt)
set_target_properties(traced PROPERTIES EXCLUDE_FROM_ALL ON)

firstdiff_plugin(reference SOURCES plugin.cpp PRIVATE reference)
