harness_library(cli SOURCES arguments command_line command_text commands console jobs list options process_setup prompt
  PUBLIC compare jobs PRIVATE models CLI11::CLI11)
target_compile_definitions(cli PRIVATE FIRSTDIFF_VERSION="${PROJECT_VERSION}")

add_executable(firstdiff main.cpp)
target_link_libraries(firstdiff PRIVATE cli)
add_dependencies(firstdiff firstdiff-worker)
