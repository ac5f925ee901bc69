find_package(Eigen3 3.4 REQUIRED NO_MODULE)
find_package(OpenMP REQUIRED COMPONENTS CXX)

firstdiff_library(reference
  SOURCES attention.cpp engine.cpp formulas.cpp gated_delta_net.cpp layers.cpp matrix.cpp pass.cpp rwkv6.cpp
  PUBLIC core Eigen3::Eigen OpenMP::OpenMP_CXX)
# Threads share out weight tiles and noisy lanes; Eigen's own would make results depend on their number.
target_compile_definitions(reference PUBLIC EIGEN_DONT_PARALLELIZE)

firstdiff_plugin(reference SOURCES plugin.cpp PRIVATE reference)
