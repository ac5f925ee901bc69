add_executable(wayward_guard wayward_guard.cpp ${PROJECT_SOURCE_DIR}/harness/trace/guard.cpp)
target_link_libraries(wayward_guard PRIVATE core)
set_target_properties(wayward_guard PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)

set(fuzz ${PROJECT_SOURCE_DIR}/fuzz)
firstdiff_test(files_test
  SOURCES capture_test.cpp damage_test.cpp interrupt_test.cpp kill_test.cpp property_test.cpp rows_test.cpp
    unknown_model_test.cpp written_test.cpp
    ../cli/cli.cpp ../core/edit.cpp ${fuzz}/seeds.cpp ${fuzz}/targets.cpp
  PRIVATE compare jobs reference nlohmann_json::nlohmann_json HDF5::HDF5)
add_dependencies(files_test product wayward_guard)
