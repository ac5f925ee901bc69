find_package(Threads REQUIRED)

firstdiff_library(test_support SOURCES support/support.cpp support/oracle.cpp PRIVATE HDF5::HDF5)
target_compile_definitions(test_support PRIVATE
  FIRSTDIFF_SOURCE_DIR="${PROJECT_SOURCE_DIR}" FIRSTDIFF_BINARY_DIR="${PROJECT_BINARY_DIR}")

# A precompiled header serves only code with its own flags, so every test gets those that any library passes on.
add_library(test_settings INTERFACE)
target_compile_options(test_settings INTERFACE -fPIC -fno-math-errno -fno-plt -fno-strict-aliasing -fopenmp-simd)
# With no checkout's path in the messages of failures, ccache can serve one checkout from another.
target_compile_options(test_settings INTERFACE -fmacro-prefix-map=${PROJECT_SOURCE_DIR}/=)
target_link_libraries(test_settings INTERFACE GTest::gmock Threads::Threads fmt::fmt nlohmann_json::nlohmann_json)
set(CMAKE_CUDA_FLAGS_RELEASE -DNDEBUG) # nvcc optimises device code all the same

file(CONFIGURE OUTPUT no_code.cpp CONTENT "")
add_library(test_headers OBJECT ${CMAKE_CURRENT_BINARY_DIR}/no_code.cpp)
target_compile_options(test_headers PRIVATE -O0)
target_link_libraries(test_headers PRIVATE test_settings)
target_precompile_headers(test_headers PRIVATE
  <filesystem> <fstream> <random> <ranges> <span> <thread> <fmt/ranges.h> <gmock/gmock.h> <nlohmann/json.hpp>)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  target_compile_options(test_settings INTERFACE -fpch-preprocess) # for ccache
endif()

add_each_subdirectory()
