harness_library(cli SOURCES arguments command_line commands console list
  PUBLIC jobs PRIVATE models CLI11::CLI11)
target_compile_definitions(cli PRIVATE FIRSTDIFF_VERSION="${PROJECT_VERSION}")

add_executable(firstdiff main.cpp)
target_link_libraries(firstdiff PRIVATE cli)
add_dependencies(firstdiff firstdiff-guard firstdiff-worker)
