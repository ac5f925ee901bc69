# A project of its own, which `run` builds with clang: only the parsers, under ASan and UBSan.
cmake_minimum_required(VERSION 3.22)
project(firstdiff_fuzz LANGUAGES CXX)

find_package(Eigen3 3.4 REQUIRED NO_MODULE)
find_package(fmt REQUIRED)
find_package(nlohmann_json 3.10 REQUIRED)
find_package(ZLIB REQUIRED)

cmake_path(GET PROJECT_SOURCE_DIR PARENT_PATH root)
set(CMAKE_CXX_STANDARD 20)
set(sanitizers -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all)
add_compile_definitions(_GLIBCXX_ASSERTIONS FIRSTDIFF_SOURCE_DIR="${root}" FIRSTDIFF_BINARY_DIR="${PROJECT_BINARY_DIR}")
include_directories(${root})
link_libraries(fmt::fmt nlohmann_json::nlohmann_json ZLIB::ZLIB)

# It gives a model's schema. Its arithmetic never runs, so it is built in the quickest way.
file(GLOB reference CONFIGURE_DEPENDS ${root}/reference/*.cpp ${root}/reference/ops/*.cpp ${root}/reference/linalg/*.cpp)
list(FILTER reference EXCLUDE REGEX "/plugin[.]cpp$")
add_library(reference OBJECT ${reference})
target_link_libraries(reference PUBLIC Eigen3::Eigen)
target_compile_options(reference PRIVATE -w)
set_target_properties(reference PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)

# It names its product for AVX-512, for which a second plain one will do.
add_library(gemm OBJECT ${root}/reference/linalg/gemm.cpp)
target_link_libraries(gemm PRIVATE Eigen3::Eigen)
target_compile_definitions(gemm PRIVATE FIRSTDIFF_GEMM=kAvx512Gemm)

file(GLOB core CONFIGURE_DEPENDS ${root}/core/*.cpp ${root}/core/formats/*.cpp ${root}/core/quantised/*.cpp
  ${root}/core/platform/files.cpp ${root}/core/platform/linux.cpp ${root}/core/platform/machine.cpp
  ${root}/core/platform/mapped_file.cpp)
list(FILTER core EXCLUDE REGEX "/(plugin|safetensors_writer)[.]cpp$")
file(GLOB_RECURSE loader CONFIGURE_DEPENDS ${root}/core/model/*.cpp)
set(texts result/waiver scenario/history scenario/op_json scenario/scenario trace/cause trace/conventions
  trace/dump_files trace/dump_folder trace/dump_layout trace/dump_mapping trace/precision trace/run_json trace/trace)
list(TRANSFORM texts REPLACE ".+" "${root}/harness/\\0.cpp")
set(targets entry.cpp seeds.cpp targets.cpp ${root}/tests/support/support.cpp)

add_executable(fuzzer ${targets} ${core} ${loader} ${texts})
target_compile_options(fuzzer PRIVATE -O1 -gline-tables-only -Wno-psabi ${sanitizers})
target_link_libraries(fuzzer PRIVATE gemm reference)
target_link_options(fuzzer PRIVATE ${sanitizers})

# Most of the time to compile is the JSON library's, so each of these groups is one unit.
set_target_properties(fuzzer PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
foreach(group core loader targets texts)
  set_source_files_properties(${${group}} PROPERTIES UNITY_GROUP ${group})
endforeach()
