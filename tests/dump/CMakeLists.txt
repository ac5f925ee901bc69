firstdiff_test(dump_test SOURCES reader_test.cpp writer_test.cpp PRIVATE jobs ZLIB::ZLIB)
add_dependencies(dump_test firstdiff-guard)

# The examples are a project of their own. This puts them under our warnings and in compile_commands.json.
add_library(example_sources OBJECT
  ${PROJECT_SOURCE_DIR}/examples/dump.c ${PROJECT_SOURCE_DIR}/examples/plugin.c)
target_link_libraries(example_sources PRIVATE headers)
target_compile_options(example_sources PRIVATE -Wall -Wextra -Wpedantic $<$<BOOL:${FIRSTDIFF_WERROR}>:-Werror>)
set_target_properties(example_sources PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF UNITY_BUILD OFF)

add_test(NAME Examples.PassAndNameTheirBugWithTheInstalledPackage
  COMMAND ${CMAKE_COMMAND}
    -DBUILD=${PROJECT_BINARY_DIR} -DEXAMPLES=${PROJECT_SOURCE_DIR}/examples -DGENERATOR=${CMAKE_GENERATOR}
    -DWORK=${CMAKE_CURRENT_BINARY_DIR}/scratch -P ${CMAKE_CURRENT_SOURCE_DIR}/examples.cmake)
