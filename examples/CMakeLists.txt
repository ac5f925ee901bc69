# A project of its own, which uses an installed firstdiff as its test.
cmake_minimum_required(VERSION 3.22)
project(firstdiff_examples LANGUAGES C)

set(CMAKE_C_STANDARD 99)
find_package(firstdiff 0.2 REQUIRED)

add_executable(llama-dump dump.c)
target_link_libraries(llama-dump PRIVATE firstdiff::headers m)

add_library(llama-plugin MODULE plugin.c)
target_link_libraries(llama-plugin PRIVATE firstdiff::headers m)
set_target_properties(llama-plugin PROPERTIES PREFIX "")

enable_testing()

# The plugin: firstdiff runs every scenario that the engine can.
add_test(NAME plugin
  COMMAND firstdiff::firstdiff run --model tiny:llama --engine $<TARGET_FILE:llama-plugin> --scenario all)

# The dump: the engine runs by itself, and firstdiff judges what it wrote.
add_custom_command(OUTPUT model/config.json
  COMMAND ${CMAKE_COMMAND} -E rm -rf model
  COMMAND firstdiff::firstdiff make-model tiny:llama:plain model)
add_custom_target(tiny-model ALL DEPENDS model/config.json)
add_test(NAME write-dump COMMAND llama-dump model dump)
add_test(NAME dump COMMAND firstdiff::firstdiff check --model model dump)
set_tests_properties(write-dump PROPERTIES FIXTURES_SETUP dump)
set_tests_properties(dump PROPERTIES FIXTURES_REQUIRED dump)
