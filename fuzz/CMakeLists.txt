# A project of its own, which `run` builds with clang: only the parsers, under ASan and UBSan.
cmake_minimum_required(VERSION 3.22)
project(firstdiff_fuzz LANGUAGES CXX)

find_package(fmt REQUIRED)
find_package(nlohmann_json 3.10 REQUIRED)
find_package(ZLIB REQUIRED)

cmake_path(GET PROJECT_SOURCE_DIR PARENT_PATH root)
set(CMAKE_CXX_STANDARD 20)
set(sanitizers -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all)
add_compile_options(-O1 -gline-tables-only ${sanitizers})
add_compile_definitions(_GLIBCXX_ASSERTIONS FIRSTDIFF_SOURCE_DIR="${root}" FIRSTDIFF_BINARY_DIR="${PROJECT_BINARY_DIR}")
include_directories(${root})
link_libraries(fmt::fmt nlohmann_json::nlohmann_json ZLIB::ZLIB)

file(GLOB core CONFIGURE_DEPENDS ${root}/core/*.cpp ${root}/core/formats/*.cpp ${root}/core/platform/files.cpp)
list(FILTER core EXCLUDE REGEX "/(plugin|safetensors_writer)[.]cpp$")
file(GLOB loader CONFIGURE_DEPENDS ${root}/core/model/*.cpp)
set(texts report/waiver scenario/history scenario/op_json scenario/scenario trace/cause trace/conventions
  trace/dump_files trace/dump_folder trace/dump_layout trace/dump_mapping trace/precision trace/run_json trace/trace)
list(TRANSFORM texts REPLACE ".+" "${root}/harness/\\0.cpp")

add_executable(fuzzer entry.cpp seeds.cpp targets.cpp ${root}/tests/support/support.cpp ${core} ${loader} ${texts})
target_link_options(fuzzer PRIVATE ${sanitizers})

# Most of the time to compile is the JSON library's, so each of these groups is one unit.
set_target_properties(fuzzer PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
foreach(group core texts)
  set_source_files_properties(${${group}} PROPERTIES UNITY_GROUP ${group})
endforeach()
