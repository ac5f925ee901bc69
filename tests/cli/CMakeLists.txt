add_library(toy_plugin MODULE toy_plugin.cpp)
target_link_libraries(toy_plugin PRIVATE reference)
set_target_properties(toy_plugin PROPERTIES PREFIX "" LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)

firstdiff_test(cli_test SOURCES cli.cpp commands_test.cpp console_test.cpp verdict_test.cpp watchdog_test.cpp
  released_test.cpp
  PRIVATE cli core nlohmann_json::nlohmann_json)
add_dependencies(cli_test product toy_plugin)

add_library(wayward_plugin MODULE wayward_plugin.cpp)
target_link_libraries(wayward_plugin PRIVATE reference)
set_target_properties(wayward_plugin PROPERTIES PREFIX "" LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)

firstdiff_test(output_test SOURCES cli.cpp output_test.cpp PRIVATE core nlohmann_json::nlohmann_json)
add_dependencies(output_test product wayward_plugin)

add_test(NAME Docs.TheTablesOfStagesAndFaultsAreUpToDate
  COMMAND python3 -B ${PROJECT_SOURCE_DIR}/scripts/doc_tables.py --check $<TARGET_FILE:firstdiff>)
