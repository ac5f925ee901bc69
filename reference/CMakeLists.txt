find_package(Eigen3 3.4 REQUIRED NO_MODULE)
find_package(OpenMP REQUIRED COMPONENTS CXX)

firstdiff_library(reference
  SOURCES attention.cpp engine.cpp formulas.cpp gated_delta_net.cpp gemm.cpp layers.cpp matrix.cpp parallel.cpp pass.cpp rwkv6.cpp
    mamba2.cpp mlp.cpp operations.cpp rwkv7.cpp short_conv.cpp weights.cpp
  PUBLIC core Eigen3::Eigen OpenMP::OpenMP_CXX)
# Threads share out weight tiles and noisy lanes; Eigen's own would make results depend on their number.
target_compile_definitions(reference PUBLIC EIGEN_DONT_PARALLELIZE)

if(FIRSTDIFF_PORTABLE)
  # The linker keeps one copy of each inline function, so Eigen's get another namespace and the others are inlined.
  add_library(gemm_avx2 OBJECT gemm.cpp)
  target_link_libraries(gemm_avx2 PRIVATE Eigen3::Eigen)
  target_compile_definitions(gemm_avx2 PRIVATE Eigen=EigenAvx2 FIRSTDIFF_GEMM=kAvx2Gemm)
  target_compile_options(gemm_avx2 PRIVATE -O2 -mavx2 -mfma)
  target_sources(reference PRIVATE $<TARGET_OBJECTS:gemm_avx2>)
endif()

firstdiff_plugin(reference SOURCES plugin.cpp PRIVATE reference)
