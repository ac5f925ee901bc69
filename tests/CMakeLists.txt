find_package(HDF5 REQUIRED COMPONENTS C)

firstdiff_library(test_support SOURCES support/support.cpp support/oracle.cpp PRIVATE HDF5::HDF5)
target_compile_definitions(test_support PRIVATE
  FIRSTDIFF_SOURCE_DIR="${PROJECT_SOURCE_DIR}" FIRSTDIFF_BINARY_DIR="${PROJECT_BINARY_DIR}")

add_each_subdirectory()
